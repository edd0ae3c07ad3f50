"""A CiA 402 drive built on durand's CANopen stack, behind an SLCAN adapter on a pseudo-terminal.

durand provides NMT, SDO, PDO, SYNC, EMCY and the EDS. The state machine, the heartbeat consumer and the motor are
implemented here. Like a small controller, the drive has one receive buffer per id, and reads each once per loop.
"""

import math
import os
import select
import threading
import time
import tty

import durand
from durand import DatatypeEnum as Type
from durand.network import NetworkABC
from durand.scheduler import VirtualScheduler

NODE, COUNTS_PER_RAD, RATED_NM, INERTIA = 1, 16384 / math.tau, 0.5, 4.6e-4
DISABLED, READY, SWITCHED_ON, ENABLED, QUICK_STOP, FAULT = 0x40, 0x21, 0x23, 0x27, 0x07, 0x08
_TORQUE_MODE, _GAIN, _STEP_S = 10, 0.025, 0.001
_WRITABLE = {
    0x6040: (Type.UNSIGNED16, 0),
    0x6060: (Type.INTEGER8, 0),
    0x6071: (Type.INTEGER16, 0),
    0x6072: (Type.UNSIGNED16, 3000),
    0x60FF: (Type.INTEGER32, 0),
}
_READ_ONLY = {
    0x1000: (Type.UNSIGNED32, 0x20192),
    0x603F: (Type.UNSIGNED16, 0),
    0x6041: (Type.UNSIGNED16, DISABLED),
    0x6061: (Type.INTEGER8, 0),
    0x6064: (Type.INTEGER32, 0),
    0x606C: (Type.INTEGER32, 0),
    0x6077: (Type.INTEGER16, 0),
}


class DurandDrive(NetworkABC):
    def __init__(self, loop_s, velocity_mode):
        self._velocity_mode = velocity_mode
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        os.set_blocking(self._master, False)
        self.channel, self._loop_s, self._subscribers = os.ttyname(self._slave), loop_s, {}
        self.state, self.position, self.velocity, self.top_speed, self.dropped_requests = DISABLED, 0.0, 0.0, 0.0, 0
        self._heartbeat_s, self._is_running = None, True
        self._scheduler = VirtualScheduler()
        durand.set_scheduler(self._scheduler)
        self.node = durand.MinimalNode(self, NODE)
        self.objects = self.node.object_dictionary
        for access, table in (("rw", _WRITABLE), ("ro", _READ_ONLY)):
            for index, (kind, value) in table.items():
                self.objects[index] = durand.Variable(kind, access, value, name=f"Object {index:X}")
        self.objects[0x6502] = durand.Variable(Type.UNSIGNED32, "ro", 0x200 | 1 << velocity_mode - 1, name="Modes")
        self.objects[0x1016] = durand.Array(durand.Variable(Type.UNSIGNED32, "rw", 0, name="Entry"), 1, name="Consumer")
        self.objects.download_callbacks[0x6040, 0].add(self._apply_controlword)
        self.objects.download_callbacks[0x1016, 1].add(lambda _: setattr(self, "_heartbeat_s", None))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def add_subscription(self, cob_id, callback):
        self._subscribers[cob_id] = callback

    def remove_subscription(self, cob_id, callback=None):
        self._subscribers.pop(cob_id, None)

    def send(self, cob_id, msg):
        if select.select([], [self._master], [], 0)[1]:
            os.write(self._master, f"t{cob_id:03X}{len(msg)}{bytes(msg).hex()}\r".encode())

    def close(self):
        self._is_running = False
        self._thread.join()
        os.close(self._master)
        os.close(self._slave)

    def _serve(self):
        partial_line, buffers, due_s = b"", {}, time.monotonic()
        while self._is_running:
            if select.select([self._master], [], [], max(due_s - time.monotonic(), 0))[0]:
                *lines, partial_line = (partial_line + os.read(self._master, 65536)).split(b"\r")
                for line in (line for line in lines if line.startswith(b"t")):
                    self._receive(buffers, int(line[1:4], 16), bytes.fromhex(line[5:].decode()))
            if time.monotonic() >= due_s:
                self._run_loop(buffers)
                buffers, due_s = {}, max(due_s + self._loop_s, time.monotonic() - 0.1)

    def _receive(self, buffers, cob_id, data):
        if cob_id == 0x600 + NODE and cob_id in buffers:
            self.dropped_requests += 1
        elif cob_id == 0x700 + (self.objects.read(0x1016, 1) >> 16):
            self._heartbeat_s = time.monotonic()
        else:
            buffers[cob_id] = data

    def _run_loop(self, buffers):
        for cob_id in sorted(buffers, key=lambda cob_id: (cob_id == 0x80, cob_id)):  # NMT first, and SYNC last
            if cob_id in self._subscribers:
                self._subscribers[cob_id](cob_id, buffers[cob_id])
        self._check_heartbeat()
        for _ in range(round(self._loop_s / _STEP_S)):
            torque = self._step_motor()
        readings = {0x6041: self.state, 0x6061: self.objects.read(0x6060, 0), 0x6077: 1000 * torque / RATED_NM}
        readings |= {0x6064: self.position * COUNTS_PER_RAD, 0x606C: self.velocity * COUNTS_PER_RAD}
        for index, value in readings.items():
            self.objects.write(index, 0, round(value))
        self._scheduler.run(self._loop_s)

    def _check_heartbeat(self):
        timeout_s = (self.objects.read(0x1016, 1) & 0xFFFF) / 1000
        if timeout_s and self._heartbeat_s and time.monotonic() - self._heartbeat_s > timeout_s:
            self._heartbeat_s, self.state = None, FAULT
            self.objects.write(0x603F, 0, 0x8130)
            self.node.emcy.set(0x8130, 0x11)

    def _apply_controlword(self, word):
        if self.state == FAULT:
            if word & 0x80:
                self.state = DISABLED
                self.objects.write(0x603F, 0, 0)
                self.node.emcy.set(0, 0)
        elif not word & 2:
            self.state = DISABLED
        elif not word & 4:
            self.state = QUICK_STOP if self.state in (ENABLED, QUICK_STOP) else DISABLED
        elif self.state != QUICK_STOP and word & 1 == 0:
            self.state = READY
        elif self.state in (READY, SWITCHED_ON, ENABLED):
            self.state = ENABLED if word & 8 and self.state != READY else SWITCHED_ON

    def _step_motor(self):
        mode, limit, torque = self.objects.read(0x6060, 0), self.objects.read(0x6072, 0) * RATED_NM / 1000, 0.0
        if self.state == QUICK_STOP:
            torque = -_GAIN * self.velocity
            self.state = DISABLED if abs(self.velocity) < 0.05 else QUICK_STOP
        elif self.state == ENABLED and mode == self._velocity_mode:
            torque = _GAIN * (self.objects.read(0x60FF, 0) / COUNTS_PER_RAD - self.velocity)
        elif self.state == ENABLED and mode == _TORQUE_MODE:
            torque = self.objects.read(0x6071, 0) * RATED_NM / 1000
        torque = max(-limit, min(limit, torque))
        self.velocity += (torque - 5e-4 * self.velocity) / INERTIA * _STEP_S
        self.position += self.velocity * _STEP_S
        self.top_speed = max(self.top_speed, self.velocity)
        return torque
