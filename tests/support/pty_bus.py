"""A CAN bus of SLCAN adapters on pseudo-terminals that are created outside twinrig."""

import contextlib
import os
import select
import threading
import tty

FRAME_LETTERS = b"tTrRdDbB"


class Adapter:
    """One adapter on the bus. It records every line that its user writes."""

    def __init__(self, descriptor, channel, is_open=False):
        self.descriptor, self.channel, self.is_open = descriptor, channel, is_open
        self.lines, self.unfinished, self._waiting = [], b"", b""
        os.set_blocking(descriptor, False)

    @property
    def frames(self):
        return [line for line in self.lines if line[:1] and line[:1] in FRAME_LETTERS]

    def deliver(self, frames):
        """Queue frames for the user. No line is cut, however slowly the user reads."""
        self._waiting = self._waiting + frames if self.is_open else b""
        with contextlib.suppress(BlockingIOError):
            self._waiting = self._waiting[os.write(self.descriptor, self._waiting) :]

    def take_frames(self):
        *lines, self.unfinished = (self.unfinished + os.read(self.descriptor, 65536)).split(b"\r")
        self.lines += lines
        for line in (line for line in lines if line in (b"O", b"L", b"C")):
            self.is_open = line != b"C"
        return b"".join(line + b"\r" for line in lines if line[:1] and line[:1] in FRAME_LETTERS)


class PtyBus:
    """A bus with the ports `twinrig.channel` and `ecu.channel`. `drive` is the channel of an emulator to connect."""

    def __init__(self, drive=None):
        self._descriptors, self._is_up = [], True
        self.twinrig, self.ecu = self._adapters = [self._make_adapter(), self._make_adapter()]
        if drive:
            self._descriptors.append(os.open(drive, os.O_RDWR | os.O_NOCTTY))
            os.write(self._descriptors[-1], b"C\rS8\rO\r")
            self._adapters.append(Adapter(self._descriptors[-1], drive, is_open=True))
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def _make_adapter(self):
        master, slave = os.openpty()
        tty.setraw(slave)
        self._descriptors += [master, slave]
        return Adapter(master, os.ttyname(slave))

    def _carry(self):
        adapters = {adapter.descriptor: adapter for adapter in self._adapters}
        while self._is_up:
            for ready in select.select(list(adapters), [], [], 0.01)[0]:
                frames = adapters[ready].take_frames()
                for other in (other for other in self._adapters if other.descriptor != ready):
                    other.deliver(frames)

    def close(self):
        self._is_up = False
        self._thread.join()
        for descriptor in self._descriptors:
            os.close(descriptor)
