"""mjbots' USB adapters, and a moteus that speaks their protocol on its own UART."""

import os
import re
import select
import time
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from twinrig.drivers.links import fdcanusb_lines
from twinrig.drivers.links.serial_port import SerialLink
from twinrig.files.keys import Integer
from twinrig.files.link import Ends, Finding, Wire
from twinrig.loop.frames import Message

Rate = Annotated[Integer, Field(gt=0)]
_CHARACTERS_AROUND_DATA = 28  # the longer direction's, with a checksum and the OK
_ANSWER_S, _ONE_DRIVE_FRAMES = 0.2, 5
_SETTING = re.compile(rb"^([01]|ERR.*)\r?\n", re.MULTILINE)


class Fdcanusb(SerialLink):
    """An fdcanusb or mjcanfd-usb-1x. It keeps its own bit rates; the rig's are used to judge the load."""

    bitrate: Rate = 1_000_000
    data_bitrate: Rate = 5_000_000
    baudrate: Rate = 921_600
    checksum: bool = False  # for a moteus's UART; the USB adapters refuse it

    @property
    def baud(self) -> int:
        return self.baudrate

    @property
    def carries_fd(self) -> bool:
        return True

    def ends(self, protocol: Ends | None) -> Ends:
        checked = int(self.checksum)
        return Ends(fdcanusb_lines.HOST, fdcanusb_lines.ADAPTER, (0, checked, 0, 0), (checked, 0, 0, 0))

    def wire(self) -> Wire:
        return self.can_wire(self.bitrate, self.data_bitrate)

    def examine_adapter(self, burst_frames: int) -> Iterator[Finding]:
        """Old firmware answers OK to a frame that it drops. The same releases do not retransmit."""
        if not self.channel or self.emulated or self.checksum:
            return
        answer, port = b"", self.open()
        try:
            os.write(port.descriptor, b"conf get can.automatic_retransmission\n")
            deadline = time.monotonic() + _ANSWER_S
            while (
                not (setting := _SETTING.search(answer))
                and select.select([port.descriptor], [], [], max(deadline - time.monotonic(), 0))[0]
                and time.monotonic() < deadline
            ):
                answer += os.read(port.descriptor, 4096)
        except OSError:  # the run or the doctor will report the port
            return
        finally:
            port.close()
        if setting and setting[1] == b"0":
            found = (
                "its adapter does not retransmit, and firmware of that age drops frames when several drives share it"
            )
            fix = "Flash fdcanusb 0.1-20250919 or later, and set can.automatic_retransmission to 1."
            yield Finding("problem" if burst_frames > _ONE_DRIVE_FRAMES else "warning", "adapter", found, fix)

    def bottleneck_s(self, message: Message) -> float:
        return self.uart_time_s(_CHARACTERS_AROUND_DATA + 2 * len(message.data))
