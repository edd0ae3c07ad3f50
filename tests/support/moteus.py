"""Test benches for single moteus blocks, and mjbots' parser to check their output."""

import math
import struct

from moteus.multiplex import SubframeType, parse_frame
from moteus.protocol import scale_register

from support.blocks import BlockBench
from twinrig.drivers.moteus import codec, emulator
from twinrig.drivers.moteus.config import MoteusEmulatorConfig
from twinrig.drivers.moteus.console import poll_frame, text_frame
from twinrig.drivers.moteus.driver import Moteus
from twinrig.loop.axis import STAMPS

KP, KD = 0.5, 0.025


def driver(**keys):
    limits = {"velocity": "60 rad/s", "torque": "0.4 N*m"}
    usual = {"driver": "moteus", "limits": limits, "kp": f"{KP} N*m/rad", "kd": f"{KD} N*m*s/rad"}
    return Moteus.model_validate(usual | keys)


def host_block(block, axis=None):
    bench = BlockBench(block, {"poll_every": 1, **(axis or driver()).constants()})
    if block is codec.decode_feedback:
        for name in ("position", "velocity", "torque", "current", "temperature", "bus_voltage", *STAMPS):
            bench[name] = math.nan
    return bench


def registers(payload, operation=SubframeType.RESPONSE):
    """Return the registers as mjbots' parser reads them, in the drive's units."""
    subframes = [subframe for subframe in parse_frame(payload) if subframe.type == operation]
    return {s.register: scale_register(s.register, s.resolution, s.value) for s in subframes}


def command(mode=10, **floats):
    """`command(x21=2.0)` writes the mode, and then register 0x21."""
    writes = (struct.pack("<BBf", 0x0D, int(name[1:], 16), value) for name, value in floats.items())
    return bytes([1, 0, mode]) + b"".join(writes)


class Firmware(BlockBench):
    """A booted emulator whose shaft stays where the test sets it. A tick is 1 ms."""

    def __init__(self, axis=None, **parameters):
        self.axis = axis or driver()
        constants = {"watchdog_s": 0.1, **self.axis.firmware_constants(MoteusEmulatorConfig()), **parameters}
        super().__init__(emulator.firmware, constants, emulator.TABLES)
        self.reboot()

    def reboot(self):
        self.step({"booting": 1, "bus_voltage": 24})
        self.step({"booting": 0})

    def send(self, payload):
        assert self.step(messages=[self.axis.message(payload, False)]) == []

    def ask(self, payload):
        (reply,) = self.step(messages=[self.axis.message(payload, True)])
        return reply.data

    def type(self, line):
        for start in range(0, len(line), 40):
            self.send(text_frame(line[start : start + 40].encode()))
        answer = self.ask(poll_frame())
        return answer[3 : 3 + answer[2]].decode()

    def wait(self, ticks):
        for _ in range(ticks):
            self.step()
        return self["reported_mode"], self["reported_code"]
