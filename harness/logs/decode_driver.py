"""Decoding of a CAN log with a rig's drivers, by the same blocks that decode frames during a run."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinrig.config.messages import suggest
from twinrig.formats.headings import Heading
from twinrig.graph.axis.wiring import wire_decoders
from twinrig.logs.can_log import Frames
from twinrig.logs.log import Samples, Values
from twinrig.loop.axis import DRIVE_LIMITS, MEASURED, SETPOINT, Mode, State
from twinrig.loop.block import block
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import MAX_FRAME_BYTES, NO_INDEX, Flag, Frame, FrameClass, Queue, frame_at, push_copy
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Header, Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig, load_rig
from twinrig.util.errors import ConfigError, FileError

_BATCH_FRAMES = 2**13
_TIMESTAMP_OF = {
    **dict.fromkeys(("position", "velocity"), "motion_time"),
    **dict.fromkeys(("torque", "current"), "torque_time"),
    **{field: f"{field}_time" for field in ("temperature", "bus_voltage")},
    **dict.fromkeys(("state", "error"), "status_time"),
}
_SENT = {"mode": "", "enabled": "", **SETPOINT, "torque_limit": DRIVE_LIMITS["torque_limit"]}


class _Playback(Record):
    next: float  # the index in the batch of the frame to play


@block
def play_frame(
    _i: Record, _o: Record, _p: Record, state: _Playback, _c: Clock, batch: Queue, received: Queue, header: Header
) -> None:
    """Deliver one frame in each tick, and set the tick's time to the frame's."""
    received.count = 0
    header.now_ns = push_copy(received, frame_at(batch, int(state.next))).time_ns
    state.next = (state.next + 1) % batch.capacity


def decode_by_driver(frames: Frames, given: str | Path, axis: str | None, notes: list[str]) -> list[Samples]:
    """Return the signals of one axis, or of every CAN axis of the rig. Raises ConfigError and FileError."""
    rig = load_rig(given)
    on_can = [name for name, config in rig.axes.items() if config.link and rig.links[config.link].carries == "can"]
    if axis and axis not in rig.axes:
        raise FileError(f"{given}: has no axis {axis}. {suggest(axis, rig.axes)}")
    if not on_can or (axis and axis not in on_can):
        raise FileError(f"{given}: has no axis {axis or 'that is'} on a CAN link, so it cannot decode a CAN log.")
    columns, silent = [], []
    channels = {channel: np.array(rows) for channel, rows in frames.by_channel().items()}
    for name in [axis] if axis else on_can:
        decoded = {channel: _decode_axis(rig, name, frames, rows) for channel, rows in channels.items()}
        decoded = {channel: found for channel, found in decoded.items() if found[0]}
        if len(decoded) > 1:
            raise ConfigError(f"has frames for {name} on the channels {' and '.join(decoded)}. Keep one channel.")
        for samples, axis_notes in decoded.values():
            columns += samples
            notes += axis_notes
        if not decoded:
            silent.append(f"{name} ({rig.axes[name].driver} {rig.axes[name].address}".rstrip() + ")")
    if not columns:
        raise ConfigError(
            f"has no feedback from {' or '.join(silent)}. Check the rig's driver and node. "
            "If the drive's messages are configured at start-up, the log must include that."
        )
    notes += [f"There is no feedback from {name}." for name in silent]
    return columns


def _decode_axis(rig: Rig, name: str, frames: Frames, rows: NDArray[np.intp]) -> tuple[list[Samples], list[str]]:
    """Return an axis's signals in the given frames, with notes. Both are empty if the axis sends no feedback."""
    signals = _play(rig, name, _to_records(frames, rows))
    now_s = np.round(frames.time_s[rows] - frames.time_s[0], 9)
    is_last = np.append(np.diff(now_s) > 0, True)  # of the frames that share a time stamp
    signals, rows, now_s = {key: values[is_last] for key, values in signals.items()}, rows[is_last], now_s[is_last]
    fresh = {field: _is_fresh(signals[f"{name}:drive.{stamp}"], now_s) for field, stamp in _TIMESTAMP_OF.items()}
    if not fresh["velocity"].any():
        return [], []
    units = {**MEASURED, "state": "", "error": "", **rig.axes[name].blocks().extra_signals}
    units |= {field: rig.axes[name].unit(unit) for field, unit in MEASURED.items()}
    fresh |= {field: fresh["velocity"] for field in units if field not in fresh}
    is_enabled, notes = signals[f"{name}.sent.enabled"] > 0, []
    if rig.axes[name].zeroes_position:  # as a run does, once the drive is armed
        origin = signals[f"{name}.position"][(fresh["position"] & (is_enabled | ~is_enabled.any())).argmax()]
        for key in ("position", "sent.position"):
            signals[f"{name}.{key}"] -= origin if np.isfinite(origin) else 0.0
    is_commanded = np.isfinite(signals[f"{name}:wire.fed_time"])  # a command stays in force until the next one
    if not is_commanded.any():
        notes.append(f"There are no commands to {name}.")
    else:
        sent = {field: unit for field, unit in _SENT.items() if field not in ("kp", "kd")}
        sent = _SENT if (signals[f"{name}.sent.mode"] == Mode.IMPEDANCE).any() else sent
        units |= {f"sent.{field}": rig.axes[name].unit(unit) for field, unit in sent.items()}
        fresh |= {f"sent.{field}": is_commanded for field in sent}
        unknown = []
        if ((signals[f"{name}.state"] == State.ENABLED) & is_commanded & ~np.maximum.accumulate(is_enabled)).any():
            for field in ("enabled", "mode", "torque_limit"):
                was_sent = np.maximum.accumulate(signals[f"{name}.sent.{field}"] != 0)
                fresh[f"sent.{field}"] = is_commanded & was_sent
                unknown += [f"{name}.sent.{field}"] if (is_commanded & ~was_sent).any() else []
            notes.append(f"The log begins with {name} running, so these are unknown until sent: {', '.join(unknown)}.")
    columns = []
    for field, unit in units.items():
        text, values = f"{name}.{field}", signals[f"{name}.{field}"][fresh[field]]
        if not np.isnan(values).all():
            columns.append(Samples(Heading(text, text, unit), rows[fresh[field]], values))
    return columns, notes


def _is_fresh(stamp_s: Values, now_s: Values) -> NDArray[np.bool_]:
    """Mark the frames that complete a new sample.

    If position and velocity come in two frames, the time stamp is that of the older, and only the second is marked.
    """
    changes = np.flatnonzero(np.isfinite(stamp_s) & (stamp_s != np.append(np.nan, stamp_s[:-1])))
    lag_s = now_s[changes] - stamp_s[changes]
    is_fresh = np.zeros(len(now_s), bool)
    is_fresh[changes[lag_s <= np.append(lag_s[1:], lag_s[-2:][:1]) + 1e-9]] = True
    return is_fresh


def _to_records(frames: Frames, rows: NDArray[np.intp]) -> NDArray[np.void]:
    """Convert python-can's messages to the tick's frame records."""
    messages = [frames.messages[row] for row in rows]
    records = np.zeros(len(messages), Frame.dtype)
    records["time_ns"] = np.round((frames.time_s[rows] - frames.time_s[0]) * 1e9)
    records["id"] = [message.arbitration_id & 0x1FFFFFFF for message in messages]
    records["length"] = [min(len(message.data), MAX_FRAME_BYTES) for message in messages]
    for flag, attribute in (
        (Flag.EXTENDED, "is_extended_id"),
        (Flag.REMOTE, "is_remote_frame"),
        (Flag.FD, "is_fd"),
        (Flag.BIT_RATE_SWITCH, "bitrate_switch"),
    ):
        records["flags"] += np.array([getattr(message, attribute) for message in messages], bool) * np.int16(flag)
    padded = b"".join(message.data[:MAX_FRAME_BYTES].ljust(MAX_FRAME_BYTES, b"\0") for message in messages)
    records["data"] = np.frombuffer(padded, np.uint8).reshape(-1, MAX_FRAME_BYTES)
    records["role"], records["axis"], records["fault"] = FrameClass.SETPOINT, NO_INDEX, NO_INDEX
    return records


def _play(rig: Rig, name: str, records: NDArray[np.void]) -> dict[str, Values]:
    """Return every signal after each frame. Both decoders get every frame, since a log seldom gives the direction."""
    program = Program(period_ns=1_000_000)
    batch, received = program.queue(_BATCH_FRAMES), program.queue(1)
    program.add("play", play_frame, memories=[batch, received, Memory(0, 0)])
    wiring = wire_decoders(program, rig, name, received, received)
    internal = [wiring.row(f"drive.{stamp}") for stamp in sorted(set(_TIMESTAMP_OF.values()))]
    program.signals |= dict.fromkeys([*internal, wiring.row("wire.fed_time"), f"{name}.sent.mode"], "")
    program.set(wiring.row("wire.fed_time"), -np.inf)
    instance = program.build(ring_rows=_BATCH_FRAMES, phase=Phase.RUNNING, start_tick=0)
    parts = []
    for first in range(0, len(records), _BATCH_FRAMES):
        played = records[first : first + _BATCH_FRAMES]
        instance.array(batch, Frame.dtype, len(played), Queue.dtype.itemsize)[:] = played
        instance.run(len(played))
        parts.append(instance.rows.take())
    return dict(zip(instance.compiled.columns, np.concatenate(parts).T, strict=True))
