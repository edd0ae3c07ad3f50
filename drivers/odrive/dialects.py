"""What differs between CANSimple 0.5 and 0.6, which reuse each other's ids and error bits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from twinrig.drivers.odrive import codec, codec_0_5, emulator, emulator_0_5, protocol, protocol_0_5
from twinrig.loop.block import Block


def _as_text(given: Any) -> Any:
    return str(given) if isinstance(given, float) else given  # YAML reads an unquoted 0.5 as a number


Family = Annotated[Literal["0.5", "0.6"], BeforeValidator(_as_text)]


@dataclass(frozen=True)
class Dialect:
    encode: Block
    decode_feedback: Block
    firmware: Block
    extra_signals: Mapping[str, str]
    describe_error: Callable[[int], str]
    clear_errors_data: bytes
    slow_polls_at_once: int
    position_before_arming: bool


DIALECTS = {
    "0.5": Dialect(
        codec_0_5.encode,
        codec_0_5.decode_feedback,
        emulator_0_5.firmware,
        codec_0_5.EXTRA_SIGNALS,
        protocol_0_5.describe_errors,
        clear_errors_data=b"",
        slow_polls_at_once=2,
        position_before_arming=False,
    ),
    "0.6": Dialect(
        codec.encode,
        codec.decode_feedback,
        emulator.firmware,
        {},
        protocol.describe_errors,
        clear_errors_data=b"\0",
        slow_polls_at_once=1,
        position_before_arming=True,
    ),
}
