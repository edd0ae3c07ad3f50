"""A serial CAN adapter: Lawicel, CANable and their like."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from twinrig.drivers.links import slcan_lines
from twinrig.drivers.links.serial_port import SerialLink
from twinrig.files.errors import Problem
from twinrig.files.keys import Integer
from twinrig.files.link import Ends, Wire
from twinrig.loop.frames import Flag, Message

# S7 is left out: adapters disagree about what it means.
_SPEED_CODES = {10_000: 0, 20_000: 1, 50_000: 2, 100_000: 3, 125_000: 4, 250_000: 5, 500_000: 6, 1_000_000: 8}
_DATA_SPEED_CODES = {2_000_000: 2, 5_000_000: 5}


class Slcan(SerialLink):
    """A serial CAN adapter, such as a CANable."""

    bitrate: Integer
    data_bitrate: Integer | None = None  # turns CAN FD on
    tty_baudrate: Annotated[Integer, Field(gt=0, validation_alias=AliasChoices("tty_baudrate", "ttyBaudrate"))] = 115200
    emulated_adapter: Literal["canable", "lawicel"] = "canable"

    _only_listens: bool = False

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        for key, codes in (("bitrate", _SPEED_CODES), ("data_bitrate", _DATA_SPEED_CODES)):
            if getattr(self, key) not in (None, *codes):
                raise Problem(f"is {getattr(self, key)}; SLCAN offers {', '.join(map(str, codes))}.", key)
        _, at, baud = (self.channel or "").partition("@")
        if at and not (baud.isdecimal() and int(baud)):
            raise Problem("has no baud rate after its @. Write, say, /dev/ttyUSB0@115200.", "channel")
        return self

    @property
    def device(self) -> str:
        return (self.channel or "").partition("@")[0]

    @property
    def baud(self) -> int:
        return int((self.channel or "").partition("@")[2] or self.tty_baudrate)

    @property
    def carries_fd(self) -> bool:
        return self.data_bitrate is not None

    def ends(self, protocol: Ends | None) -> Ends:
        adapter = (0, -1, _SPEED_CODES[self.bitrate], int(self.emulated_adapter == "lawicel"))
        return Ends(slcan_lines.HOST, slcan_lines.ADAPTER, adapter)

    def wire(self) -> Wire:
        return self.can_wire(self.bitrate, self.data_bitrate)

    @property
    def can_be_silent(self) -> bool:
        """A CANable leaves its silent mode when it is opened, and cannot be told from a Lawicel."""
        return False

    def listening(self) -> Self:
        silent = self.model_copy()
        silent._only_listens = True
        return silent

    def greeting(self) -> bytes:
        # No empty line: a CANable would repeat whatever it was sent last.
        data_speed = f"Y{_DATA_SPEED_CODES[self.data_bitrate]}\r" if self.data_bitrate else ""
        # A Lawicel refuses M1, opens on L, and refuses to open again. A CANable ignores L, and may ignore M1.
        silence = "M1\rL\r" if self._only_listens else ""
        return f"C\rS{_SPEED_CODES[self.bitrate]}\r{data_speed}{silence}O\r".encode()

    def farewell(self) -> bytes:
        return b"C\rM0\r" if self._only_listens else b"C\r"  # or a CANable stays silent for its next user

    def bottleneck_s(self, message: Message) -> float:
        return self.uart_time_s((11 if message.flags & Flag.EXTENDED else 6) + 2 * len(message.data))
