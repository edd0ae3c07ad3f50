"""Says, from listening alone, why a mapped device gives no readings."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from twinrig.drivers.dbc.codec import Slot
from twinrig.drivers.dbc.packing import count_in, has_id_of, passes_checksum
from twinrig.drivers.dbc.tables import MuxedMessage
from twinrig.drivers.setup import other_commander
from twinrig.loop.io.frames import Frame, Message
from twinrig.sdk.link import Finding

MOTION = {Slot.MEASURED_POSITION, Slot.MEASURED_VELOCITY}
STATUS = {Slot.STATE, Slot.CAUSE, Slot.FLAGS}
_MAX_IDS_LISTED = 8


def survey(pages: list[MuxedMessage], heard: Sequence[Message]) -> Iterator[Finding]:
    frames = [message.as_frame() for message in heard]
    vital = {page.name for page in pages if page.slots & (MOTION | STATUS)}
    for name, page in {page.name: page for page in pages}.items():
        row = SimpleNamespace(**{"checksum_bits": 0, "counter_bits": 0} | page.row)
        own = [frame for frame in frames if has_id_of(frame, row)]
        if row.to_drive and own:
            found = f"something else on the bus is sending {name}"
            yield other_commander(found)
        elif own:
            yield _judge(name, row, own)
        elif not row.to_drive:
            yield _missing(name, page.blank.id, sorted({frame.id for frame in frames}), name in vital)


def _missing(name: str, frame_id: int, ids: list[int], is_vital: bool) -> Finding:
    found = f"{name} ({frame_id:#x}) is not heard"
    fix = "Check its power, the wiring and terminators, and that `bitrate` is the device's."
    if ids:
        found += f", but these ids are: {', '.join(f'{other:#x}' for other in ids[:_MAX_IDS_LISTED])}"
        fix = "Check `file` and `id_offset`, and that the device sends it unasked."
    return Finding("problem" if is_vital else "warning", name, found, fix)


def _judge(name: str, row: SimpleNamespace, frames: list[Frame]) -> Finding:
    whole = [frame for frame in frames if frame.length >= row.length]
    intact = [frame for frame in whole if passes_checksum(frame, row)]
    if not whole:
        found = f"{name} has {frames[0].length} bytes, but {row.length} in the DBC"
        return Finding("problem", name, found, "Use the DBC file of this firmware.")
    if 2 * len(intact) < len(whole):
        found = f"{len(whole) - len(intact)} of {len(whole)} frames of {name} fail their checksum"
        return Finding("problem", name, found, "Correct `checksum`, from the device's manual.")
    if row.counter_bits and len(intact) > 2 and len({count_in(frame, row) for frame in intact}) == 1:
        return Finding("problem", name, f"the counter of {name} is frozen", "Restart the device, or correct `counter`.")
    return Finding("ok", name, f"{len(intact)} good frames of {len(frames)} heard")
