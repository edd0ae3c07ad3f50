"""mjbots' USB adapters, and a moteus that speaks their protocol on its own UART."""

from typing import Annotated

from pydantic import Field

from twinrig.drivers.links import fdcanusb_lines
from twinrig.drivers.links.serial_port import SerialLink
from twinrig.files.keys import Integer
from twinrig.files.link import Ends, Wire
from twinrig.loop.frames import Message

Rate = Annotated[Integer, Field(gt=0)]
_CHARACTERS_AROUND_DATA = 28  # the longer direction's, with a checksum and the OK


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

    def bottleneck_s(self, message: Message) -> float:
        return self.uart_time_s(_CHARACTERS_AROUND_DATA + 2 * len(message.data))
