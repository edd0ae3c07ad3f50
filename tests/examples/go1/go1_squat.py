"""Robot software that knows nothing of twinrig: a Go1 with Damiao drives stands up, squats and stands again.

Usage: go1_squat.py FR_PORT FL_PORT RR_PORT RL_PORT. Each is a leg's SLCAN adapter, and the IMU of imu.dbc is on the
first. The motors are enabled one at a time. If the IMU reports a tilt or goes silent, the legs are only damped.
"""

import math
import struct
import sys
import time
from pathlib import Path

import can

PERIOD_S = 0.02
ATTITUDE_ID, IMU_IDS = 0x321, (0x320, 0x321)
ENABLE, CLEAR_ERRORS = 0xFC, 0xFB
POSITION_RANGE_RAD, KP_RANGE, KD_RANGE = 12.5, 500.0, 5.0
KP, KD = 80.0, 2.0
STAND_RAD, SQUAT_RAD = (0.0, 0.7, -1.4), (0.0, 1.15, -2.3)  # hip, thigh and calf
MOVE_S, REST_S = 0.5, 0.2
MAX_TILT_RAD, IMU_TIMEOUT_S = 0.5, 1.0


class Motor:
    def __init__(self, bus, node):
        self.bus, self.node = bus, node
        self.position_rad, self.target_rad, self.is_enabled = None, None, False

    def send(self, data):
        self.bus.send(can.Message(arbitration_id=self.node, data=data, is_extended_id=False))

    def request(self, code):
        self.send(bytes([0xFF] * 7 + [code]))

    def command(self, kp):
        """Send position, velocity, kp, kd and torque in 16 and 4 x 12 bits. The middle of a range is zero."""
        position = round((self.target_rad / POSITION_RANGE_RAD + 1) / 2 * 0xFFFF)
        gains = round(kp / KP_RANGE * 0xFFF) << 12 | round(KD / KD_RANGE * 0xFFF)
        self.send((position << 48 | 0x7FF << 36 | gains << 12 | 0x7FF).to_bytes(8, "big"))

    def read(self, data):
        self.is_enabled = data[0] >> 4 == 1
        self.position_rad = (int.from_bytes(data[1:3], "big") / 0xFFFF * 2 - 1) * POSITION_RANGE_RAD


class Robot:
    def __init__(self, ports):
        self.buses = [can.Bus(port, "slcan", bitrate=1_000_000, sleep_after_open=0) for port in ports]
        self.motors = {(bus, node): Motor(bus, node) for bus in self.buses for node in (1, 2, 3)}
        self.tilt_rad, self.imu_s, self.kp = None, None, KP

    def cycle(self):
        """Command the motors that have a target, wait for one period, and read all that has arrived."""
        for motor in self.motors.values():
            if motor.target_rad is not None:
                motor.command(self.kp)
        time.sleep(PERIOD_S)
        for bus in self.buses:
            while frame := bus.recv(0.001):
                if frame.arbitration_id == ATTITUDE_ID:
                    _, x, y, _ = (raw / 10_000 for raw in struct.unpack("<4h", frame.data))
                    self.tilt_rad, self.imu_s = 2 * math.asin(min(math.hypot(x, y), 1.0)), time.monotonic()
                elif frame.arbitration_id not in IMU_IDS and (motor := self.motors.get((bus, frame.data[0] & 0xF))):
                    motor.read(frame.data)
        if self.kp and self.imu_s and (self.tilt_rad > MAX_TILT_RAD or time.monotonic() - self.imu_s > IMU_TIMEOUT_S):
            self.kp = 0.0
            print("fallen", flush=True)

    def enable(self):
        while self.imu_s is None:
            self.cycle()
        for motor in self.motors.values():
            motor.request(CLEAR_ERRORS)
            motor.request(ENABLE)
            while not motor.is_enabled:
                self.cycle()
            motor.target_rad = motor.position_rad

    def move(self, pose_rad):
        began_s, starts_rad = time.monotonic(), [motor.target_rad for motor in self.motors.values()]
        while (elapsed_s := time.monotonic() - began_s) < MOVE_S + REST_S:
            share = (1 - math.cos(math.pi * min(elapsed_s / MOVE_S, 1.0))) / 2
            for motor, start_rad in zip(self.motors.values(), starts_rad, strict=True):
                motor.target_rad = start_rad + share * (pose_rad[motor.node - 1] - start_rad)
            self.cycle()


def main(ports):
    while not all(Path(port).exists() for port in ports):
        time.sleep(PERIOD_S)
    robot = Robot(ports)
    robot.enable()
    for pose_rad in (STAND_RAD, SQUAT_RAD, STAND_RAD):
        robot.move(pose_rad)
    while True:
        robot.cycle()


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except can.CanError as error:
        sys.exit(f"the bus was lost: {error}")
