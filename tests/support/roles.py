"""An external controller in virtual time: the test itself sends the frames, on the controller's port."""

import contextlib
import os
import struct

from support.lab import LOOSE_TIMING, ODRIVE, ROOT

NODE = 3
HEARTBEAT, SET_STATE, ESTIMATES, SET_MODE, SET_VELOCITY, CLEAR_ERRORS = 0x01, 0x07, 0x09, 0x0B, 0x0D, 0x18
SET_POSITION, SET_LIMITS = 0x0C, 0x0F
SERVED = {"axes.wheel.role": "served"}
GATEWAY = {
    "axes.wheel.role": "gateway",
    "axes.wheel.ecu_link": "ecu",
    "links.ecu": {"interface": "slcan", "bitrate": 1000000},
}
EXTERNAL = {"kind": "external", "wait": "0 s"}
# On a busy computer, the controller may be delayed by tenths of a second.
LONG_TIMEOUTS = LOOSE_TIMING | {"axes.wheel.watchdog": "800 ms", "axes.wheel.limits.readback_age": "800 ms"}
CRUISE = {"policy.wait": "60 s", "duration": "1.5 s", "checks[2].always": "wheel.command.age < 800 ms"}
CRUISE |= {"checks[3].band": "15 rad/s"}


def example(name):
    return str(ROOT / "docs" / "roles" / f"{name}.scenario.yaml")


def slower_example_dbc():
    """Return the example DBC with longer cycle times. On a busy computer, python-can cannot read 700 frames/s."""
    text = (ROOT / "rigs" / "example-drive.dbc").read_text()
    return text.replace("BO_ 384 2;", "BO_ 384 20;").replace("BO_ 385 5;", "BO_ 385 20;")


class Controller:
    """A controller that sends an ODrive's CANSimple commands over SLCAN."""

    def __init__(self, lab, changes, rig=ODRIVE, **scenario):
        self.live = lab.start(lab.scenario(**{"policy": EXTERNAL} | scenario), rig, changes=changes)
        assert self.live.session.is_running, self.live.wait().reasons
        (open_far_end,) = self.live.session.executor.ports.far_ends.values()
        self._port, self._unread, self.received = open_far_end(), b"", []

    @staticmethod
    def line(frame_id, data=b""):
        return f"t{frame_id:03X}{len(data)}{data.hex().upper()}\r".encode()

    def write(self, content):
        os.write(self._port.descriptor, content)

    def send(self, frame_id, data=b""):
        self.write(self.line(frame_id, data))

    def send_command(self, command, layout="", *values):
        self.send(NODE << 5 | command, struct.pack(f"<{layout}", *values))

    def enable(self):
        self.send_command(CLEAR_ERRORS, "B", 0)
        self.send_command(SET_MODE, "II", 2, 1)
        self.send_command(SET_STATE, "I", 8)

    def hold(self, speed_rad_s, until_s):
        """Command a speed every 10 ms, until `until_s` or the end of the run. None sends nothing."""
        session = self.live.session
        while session.is_running and session.time_s < until_s:
            if speed_rad_s is not None:
                self.send_command(SET_VELOCITY, "ff", speed_rad_s / 6.283185307179586, 0)
            session.advance(until_s=session.time_s + 0.01)
            self.listen()

    def listen(self):
        with contextlib.suppress(OSError):
            self._unread += os.read(self._port.descriptor, 65536)
        *lines, self._unread = self._unread.split(b"\r")
        self.received += [(int(line[1:4], 16), bytes.fromhex(line[5:].decode())) for line in lines if line[:1] == b"t"]

    def speeds_received(self):
        return [
            struct.unpack("<ff", data)[1] * 6.283185307179586 for i, data in self.received if i == NODE << 5 | ESTIMATES
        ]
