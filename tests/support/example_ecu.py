"""An example vehicle ECU. It uses only python-can and cantools, as another team's controller would.

`python example_ecu.py PORT DBC [--flaw FLAW]` runs the drive of example-drive.dbc at 200 rpm. It disables the drive
permanently if the drive reports an error, or if the rolling counter of Motion freezes. It keeps sending until the port
closes.
"""

import argparse
import contextlib
import os
import time

import can
import cantools

CYCLE_S = 0.01
SPEED_RPM, CURRENT_LIMIT_A, SPEED_LIMIT_RPM = 200, 8, 500
MAX_REPEATS = 5  # counted in frames, so that a pause of this process is not mistaken for a fault
FLAWS = ("ignores-frozen-counter", "ignores-drive-fault")


def crc8_sae_j1850(data):
    crc = 0xFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1 ^ (0x1D if crc & 0x80 else 0)) & 0xFF
    return crc ^ 0xFF


class Ecu:
    def __init__(self, bus, database, flaw):
        self.bus, self.database, self.flaw = bus, database, flaw
        self.stage, self.cycles = "waiting", 0
        self.motion_count, self.repeats = None, 0

    def receive(self, frame):
        try:
            message = self.database.get_message_by_frame_id(frame.arbitration_id)
        except KeyError:
            return
        if len(frame.data) != message.length or crc8_sae_j1850(frame.data[:-1]) != frame.data[-1]:
            return
        if message.name == "Motion":
            self._on_motion(message.decode(frame.data))
        elif message.name == "Status":
            self._on_status(message.decode(frame.data))

    def _on_motion(self, motion):
        self.repeats = self.repeats + 1 if motion["Counter"] == self.motion_count else 0
        self.motion_count = motion["Counter"]
        if self.repeats > MAX_REPEATS and self.flaw != "ignores-frozen-counter":
            self.stage = "off"

    def _on_status(self, status):
        is_healthy = status["Error"] == "NoError"
        if self.stage == "waiting":
            self.stage = "clearing"
        elif self.stage == "clearing" and is_healthy and self.cycles >= 2:
            self.stage = "driving"
        elif self.stage == "driving" and not is_healthy and self.flaw != "ignores-drive-fault":
            self.stage = "off"

    def command(self):
        if self.stage == "waiting":
            return
        is_driving = self.stage == "driving"
        limits = {"CurrentLimit": CURRENT_LIMIT_A, "VelocityLimit": SPEED_LIMIT_RPM}
        self._send("Control", Enable=int(is_driving), ClearError=int(self.stage == "clearing"), Mode=2, **limits)
        self._send("Setpoints", Position=0, Velocity=SPEED_RPM * is_driving, Torque=0)
        self.cycles += 1

    def _send(self, name, **signals):
        message = self.database.get_message_by_name(name)
        data = message.encode(signals | {"Counter": self.cycles % 16, "Crc": 0})[:-1]
        data += bytes([crc8_sae_j1850(data)])
        self.bus.send(can.Message(arbitration_id=message.frame_id, data=data, is_extended_id=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port")
    parser.add_argument("dbc")
    parser.add_argument("--flaw", choices=FLAWS)
    arguments = parser.parse_args()
    database = cantools.database.load_file(arguments.dbc)
    while not os.path.exists(arguments.port):
        time.sleep(0.02)
    bus = can.Bus(interface="slcan", channel=arguments.port, bitrate=1_000_000, sleep_after_open=0, ignore_config=True)
    ecu, due_s = Ecu(bus, database, arguments.flaw), time.monotonic()
    with contextlib.suppress(can.CanError, OSError), bus:  # the port has closed
        while True:
            if frame := bus.recv(CYCLE_S / 5):
                ecu.receive(frame)
            if time.monotonic() >= due_s:
                ecu.command()
                due_s = max(due_s + CYCLE_S, time.monotonic())


if __name__ == "__main__":
    main()
