"""Compares the frames on a link with a drive's mapping, for `twinrig doctor` and before arming."""

from collections.abc import Iterator, Sequence

from twinrig.loop.io.frames import Frame, Message
from twinrig.sdk.link import Finding, other_commander
from twinrig.sdk.mapped.slots import MOTION_SLOTS, STATUS_SLOTS
from twinrig.sdk.messages.packing import Page, Purpose, get_counter, matches_id, passes_checksum
from twinrig.sdk.messages.page_codec import PageCodec
from twinrig.sdk.messages.pages import MuxedMessage

_MAX_IDS_LISTED = 8


def survey(pages: Sequence[MuxedMessage], received: Sequence[Message], *, was_polled: bool) -> Iterator[Finding]:
    """Yield a finding for each message. Replies are expected only if `was_polled`."""
    frames = [message.as_frame() for message in received]
    required = {page.name for page in pages if page.slots & (MOTION_SLOTS | STATUS_SLOTS)}
    for page in {(page.name, page.row["to_drive"]): page for page in pages if page.purpose != Purpose.REQUEST}.values():
        codec = PageCodec(page)
        matching = [frame for frame in frames if matches_id(frame, codec.row)]
        if page.row["to_drive"]:
            is_also_feedback = any(not other.row["to_drive"] and other.ids == page.ids for other in pages)
            if matching and not is_also_feedback:
                yield other_commander(f"something else on the bus is sending {page.name}")
        elif matching:
            yield _check_frames(page.name, codec.row, matching)
        elif was_polled or page.purpose != Purpose.REPLY:
            yield _missing_message(page, sorted({frame.id for frame in frames}), page.name in required)


def _missing_message(page: MuxedMessage, ids: list[int], is_required: bool) -> Finding:
    found = f"{page.name} ({page.blank.id:#x}) was not received"
    fix = "Check the device's power, the wiring, the termination and `bitrate`."
    if page.row["overhead_bytes"]:
        fix = "Check the device's power, the wiring, `baudrate`, and the sync bytes, length and checksum of `packet`."
    if ids:
        found += f", but these ids were: {', '.join(f'{other:#x}' for other in ids[:_MAX_IDS_LISTED])}"
        sent = "in reply to its poll" if page.purpose == Purpose.REPLY else "cyclically"
        fix = f"Check its id, as from `file` and `id_offset`, and that the device sends it {sent}."
    return Finding("problem" if is_required else "warning", page.name, found, fix)


def _check_frames(name: str, row: Page, frames: list[Frame]) -> Finding:
    """Check the length, checksum and rolling counter of one message's frames."""
    complete = [frame for frame in frames if frame.length >= row.length]
    intact = [frame for frame in complete if passes_checksum(frame, row)]
    if not complete:
        found = f"{name} has {frames[0].length} bytes, but {row.length:g} in its description"
        return Finding("problem", name, found, "Use the description for the device's firmware.")
    if 2 * len(intact) < len(complete):
        found = f"{len(complete) - len(intact)} of {len(complete)} frames of {name} fail their checksum"
        return Finding("problem", name, found, "Correct `checksum`, from the device's manual.")
    if row.counter_bits and len(intact) > 2 and len({get_counter(frame, row) for frame in intact}) == 1:
        return Finding("problem", name, f"the counter of {name} is frozen", "Restart the device, or correct `counter`.")
    return Finding("ok", name, f"{len(intact)} of {len(frames)} received frames are valid")
