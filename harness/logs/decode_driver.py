"""Frames as a run's signals: a rig's driver decodes them with the very blocks that it uses in the tick."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.config.document import suggest
from twinrig.formats.headings import Heading
from twinrig.graph.axis.wiring import wire_decoders
from twinrig.logs.can_log import Frames
from twinrig.logs.log import Samples, Values
from twinrig.loop.axis import DRIVE_LIMITS, MEASURED, SETPOINT, Mode, State
from twinrig.loop.block import block
from twinrig.loop.instance import Memory
from twinrig.loop.io.frames import MAX_FRAME_BYTES, NOBODY, Flag, Frame, FrameClass, Queue, frame_at, push_copy
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Header, Phase
from twinrig.loop.program import Program
from twinrig.schema.rig import Rig, load_rig
from twinrig.util.errors import ConfigError, FileError

_BATCH_FRAMES = 2**13
_STAMP_OF = {
    **dict.fromkeys(("position", "velocity"), "motion_time"),
    **dict.fromkeys(("torque", "current"), "torque_time"),
    **{field: f"{field}_time" for field in ("temperature", "bus_voltage")},
    **dict.fromkeys(("state", "error"), "status_time"),
}
_SENT = {"mode": "", "enabled": "", **SETPOINT, "torque_limit": DRIVE_LIMITS["torque_limit"]}


@block(state=["next"], memories=[Queue, Queue, Header])
def play_frame(
    _i: Record, _o: Record, _p: Record, state: Struct, _c: Clock, batch: Struct, arrived: Struct, instance: Struct
) -> None:
    """Each tick brings one frame, and takes place at that frame's time."""
    arrived.count = 0
    instance.now_ns = push_copy(arrived, frame_at(batch, int(state.next))).time_ns
    state.next = (state.next + 1) % batch.capacity


def decode_by_driver(frames: Frames, given: str | Path, axis: str | None, notes: list[str]) -> list[Samples]:
    rig = load_rig(given)
    on_can = [name for name, keys in rig.axes.items() if keys.link and rig.links[keys.link].carries == "can"]
    if axis and axis not in rig.axes:
        raise FileError(f"{given}: has no axis {axis}. {suggest(axis, rig.axes)}")
    if not on_can or (axis and axis not in on_can):
        raise FileError(f"{given}: has no axis {axis or 'that is'} on a CAN link, so it cannot decode a CAN log.")
    columns, silent = [], []
    channels = {channel: np.array(rows) for channel, rows in frames.by_channel().items()}
    for name in [axis] if axis else on_can:
        heard = {channel: _decode_axis(rig, name, frames, rows) for channel, rows in channels.items()}
        heard = {channel: found for channel, found in heard.items() if found[0]}
        if len(heard) > 1:
            raise ConfigError(f"has frames that fit {name} on the channels {' and '.join(heard)}. Keep one channel.")
        for samples, remarks in heard.values():
            columns += samples
            notes += remarks
        if not heard:
            silent.append(f"{name} ({rig.axes[name].driver} {rig.axes[name].address}".rstrip() + ")")
    if not columns:
        raise ConfigError(
            f"has no readback of {' or '.join(silent)}. Check the rig's driver and node. "
            "A CANopen log must include the start of its node."
        )
    notes += [f"There is no readback of {name}." for name in silent]
    return columns


def _decode_axis(rig: Rig, name: str, frames: Frames, rows: NDArray[np.intp]) -> tuple[list[Samples], list[str]]:
    signals = _play(rig, name, _records(frames, rows))
    now_s = np.round(frames.time_s[rows] - frames.time_s[0], 9)
    is_last = np.append(np.diff(now_s) > 0, True)  # of the frames that share a stamp
    signals, rows, now_s = {key: values[is_last] for key, values in signals.items()}, rows[is_last], now_s[is_last]
    fresh = {field: _is_fresh(signals[f"{name}:drive.{stamp}"], now_s) for field, stamp in _STAMP_OF.items()}
    if not fresh["velocity"].any():
        return [], []
    units = {**MEASURED, "state": "", "error": "", **rig.axes[name].blocks().extra_signals}
    fresh |= {field: fresh["velocity"] for field in units if field not in fresh}
    is_enabled, notes = signals[f"{name}.sent.enabled"] > 0, []
    if rig.axes[name].zeroes_position:  # as a run does, once the drive is armed
        origin = signals[f"{name}.position"][(fresh["position"] & (is_enabled | ~is_enabled.any())).argmax()]
        for key in ("position", "sent.position"):
            signals[f"{name}.{key}"] -= origin if np.isfinite(origin) else 0.0
    is_commanded = np.isfinite(signals[f"{name}:wire.fed_time"])  # from then on, a command stands until the next
    if not is_commanded.any():
        notes.append(f"There are no commands to {name}.")
    else:
        sent = {field: unit for field, unit in _SENT.items() if field not in ("kp", "kd")}
        sent = _SENT if (signals[f"{name}.sent.mode"] == Mode.IMPEDANCE).any() else sent
        units |= {f"sent.{field}": unit for field, unit in sent.items()}
        fresh |= {f"sent.{field}": is_commanded for field in sent}
        unknown = []
        if ((signals[f"{name}.state"] == State.ENABLED) & is_commanded & ~np.maximum.accumulate(is_enabled)).any():
            for field in ("enabled", "mode", "torque_limit"):
                is_told = np.maximum.accumulate(signals[f"{name}.sent.{field}"] != 0)
                fresh[f"sent.{field}"] = is_commanded & is_told
                unknown += [f"{name}.sent.{field}"] if (is_commanded & ~is_told).any() else []
            notes.append(f"The log begins with {name} running, so these are unknown until sent: {', '.join(unknown)}.")
    columns = []
    for field, unit in units.items():
        text, values = f"{name}.{field}", signals[f"{name}.{field}"][fresh[field]]
        if not np.isnan(values).all():
            columns.append(Samples(Heading(text, text, unit), rows[fresh[field]], values))
    return columns, notes


def _is_fresh(stamp_s: Values, now_s: Values) -> NDArray[np.bool_]:
    """Where position and velocity come in two frames, the stamp is the older one's; then the second frame counts."""
    changes = np.flatnonzero(np.isfinite(stamp_s) & (stamp_s != np.append(np.nan, stamp_s[:-1])))
    lag_s = now_s[changes] - stamp_s[changes]
    is_fresh = np.zeros(len(now_s), bool)
    is_fresh[changes[lag_s <= np.append(lag_s[1:], lag_s[-2:][:1]) + 1e-9]] = True
    return is_fresh


def _records(frames: Frames, rows: NDArray[np.intp]) -> NDArray[Any]:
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
    records["role"], records["axis"], records["fault"] = FrameClass.SETPOINT, NOBODY, NOBODY
    return records


def _play(rig: Rig, name: str, records: NDArray[Any]) -> dict[str, Values]:
    """Each signal after each frame. Both decoders see every frame, since a log seldom says who sent it."""
    program = Program(period_ns=1_000_000)
    batch, arrived = program.queue(_BATCH_FRAMES), program.queue(1)
    program.add("play", play_frame, memories=[batch, arrived, Memory(0, 0)])
    wiring = wire_decoders(program, rig, name, arrived, arrived)
    private = [wiring.row(f"drive.{stamp}") for stamp in sorted(set(_STAMP_OF.values()))]
    program.signals |= dict.fromkeys([*private, wiring.row("wire.fed_time"), f"{name}.sent.mode"], "")
    program.set(wiring.row("wire.fed_time"), -np.inf)
    instance = program.build(ring_rows=_BATCH_FRAMES, phase=Phase.RUNNING, start_tick=0)
    parts = []
    for first in range(0, len(records), _BATCH_FRAMES):
        played = records[first : first + _BATCH_FRAMES]
        instance.array(batch, Frame.dtype, len(played), Queue.dtype.itemsize)[:] = played
        instance.run(len(played))
        parts.append(instance.rows.take())
    return dict(zip(instance.compiled.columns, np.concatenate(parts).T, strict=True))
