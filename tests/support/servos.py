"""Runs and block benches for the bus servos, and a stand-in for the serial port of a vendor's client."""

import json
import time

from support.blocks import BlockBench
from support.lab import SERVO_RIGS, profile
from twinrig.config.document import Document
from twinrig.config.registry import find_file
from twinrig.drivers.servo_bus.frames import REPLY_DATA, Kind, id_of
from twinrig.loop.io.frames import Message
from twinrig.schema.rig import load_rig

DYNAMIXEL, FEETECH = SERVO_RIGS
LAST_RESORT = {"last_resort": "power_cycle"}
_SWEEP = """import twinrig

@twinrig.policy(writes={writes})
def sweep(inputs, outputs, parameters, state, clock):
"""


def on_joint(**keys):
    """Return overrides for the axis `joint`. In a key, `__` means a dot."""
    return {f"axes.joint.{key.replace('__', '.')}": value for key, value in keys.items()}


def ramp(command="position", to="0.8 rad", by="0.8 s"):
    return profile(command, ("0 s", f"0 {to.split()[1]}"), (by, to), axis="joint")


def scenario(lab, **keys):
    usual = {"rate": "200 Hz", "policy": ramp(), "checks": [{"name": "sane", "always": "joint.age >= 0 s"}]}
    return lab.scenario(**usual | keys)


def chain(lab, rig, count=12, **keys):
    """Return a scenario that turns each servo of a chain at 0.5 rad/s, and the rig. The first axis is `joint`."""
    tree, names = Document.read(find_file("rig", rig)).tree, ["joint", *(f"joint_{n}" for n in range(2, count + 1))]
    tree["axes"] = {name: tree["axes"]["joint"] | {"node": node} for node, name in enumerate(names, 1)}
    lines = "".join(f"    outputs.{name} = 0.5 * clock.time_s\n" for name in names)
    lab.write("sweep.py", _SWEEP.format(writes=dict.fromkeys(names, "rad")) + lines)
    policy = {"kind": "./sweep.py:sweep", "connect": {name: f"{name}.command.position" for name in names}}
    return scenario(lab, **{"policy": policy, "rate": "100 Hz"} | keys), lab.write("chain.rig.yaml", json.dumps(tree))


def write(address, data, node=1, kind=Kind.WRITE):
    return Message(id_of(kind, address), bytes([node]) + bytes(data))


def read(address, count, node=1, turn=0):
    return Message(id_of(Kind.READ, address), bytes([node, count, turn]))


def reply(address, data, node=1, error=0):
    return Message(id_of(Kind.REPLY, address), bytes([node, error, 0]) + bytes(data))


def writes_of(run):
    """Return the address and the value of each write that a run made, in order."""
    frames = [frame for frame in run.frames.to_pylist() if frame["id"] >> 16 == Kind.WRITE]
    return [(frame["id"] & 0xFFFF, int.from_bytes(frame["data"][1:], "little")) for frame in frames]


def values_read(run, address, size):
    """Return each value that the servo gave for a read of that item alone."""
    replies = [frame["data"] for frame in run.frames.to_pylist() if frame["id"] == id_of(Kind.REPLY, address)]
    return [int.from_bytes(data[REPLY_DATA:], "little") for data in replies if len(data) == REPLY_DATA + size]


def axis_of(rig, **keys):
    overrides = [f"{key}={value}" for key, value in on_joint(**keys).items()]
    return load_rig(rig, "lockstep", overrides=overrides).axes["joint"]


def firmware_of(rig, **table):
    """Return a servo's firmware, booted."""
    axis = axis_of(rig)
    settings = axis.emulator_config.model_validate({"table": {name: str(value) for name, value in table.items()}})
    bench = BlockBench(axis.blocks().firmware, axis.firmware_constants(settings), axis.firmware_tables(settings))
    bench.step({"booting": 1})
    bench.step({"booting": 0})
    return bench


class MemorySerial:
    """Keeps what a client writes, and gives it `unread`."""

    def __init__(self):
        self.written = self.unread = b""

    def write(self, data):
        self.written += bytes(data)
        return len(data)

    def read(self, count):
        data, self.unread = self.unread[:count], self.unread[count:]
        return data

    def flush(self):
        pass

    reset_input_buffer = flush

    def take(self, port):
        """Return what was written, and free the client's port, which still waits for a reply."""
        written, self.written, port.is_using = self.written, b"", False
        return written


def until_success(exchange, is_right):
    """Repeat an exchange until its result is right, since a client may time out on a busy computer."""
    deadline_s = time.monotonic() + 30
    while not is_right(result := exchange()):
        assert time.monotonic() < deadline_s, f"the last result was {result}"
        time.sleep(0.005)
    return result
