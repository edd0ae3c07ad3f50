"""Wires the far end of a link: its adapter, the wire, and each axis's firmware and motor."""

import math
from functools import cache
from typing import Any

from pydantic import create_model

from twinrig.graph.axis.sensors import wire_emulated_sensor
from twinrig.graph.emulation import device
from twinrig.graph.emulation.twins import drive_gains, wire_model
from twinrig.loop.axis import FIRMWARE_INPUTS, MOTOR, Mode
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.io.stream import Port
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program, prefixed
from twinrig.loop.random import stream_of
from twinrig.models.plants.mechanics import LOAD
from twinrig.models.plants.motor import SUPPLY, Motor, coupled_motor, motor, supply
from twinrig.models.plants.rigid import Rigid
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.schema.rig import Rig, twin_keys
from twinrig.sdk.driver import Driver, EmulatorConfig
from twinrig.sdk.fault import REPORTED
from twinrig.util.errors import ConfigError

ADAPTER_QUEUE_FRAMES = 63  # as in a CANable
_FRAMES_PER_TICK = 256


def emulator_row(axis: str, name: str) -> str:
    """`name` is a knob, or `firmware.*` or `motor.*`."""
    return f"{axis}:emulator.{name}"


@cache
def emulator_keys(emulator_config: type[EmulatorConfig]) -> Any:
    return create_model("Emulator", __base__=(emulator_config, Motor))


def emulator_settings(rig: Rig, name: str) -> Any:
    """The truth about an emulated axis. What `emulator:` leaves out is the twin's, apart from its delay: the wire
    and the firmware make their own. One that states its inertia is a machine of its own, and takes nothing that was
    fitted, or a twin would be held against its own guesses."""
    axis = rig.axes[name]
    owner = axis.shaft if axis.shaft and not axis.twin else name
    posterior = rig.posteriors.get(owner)
    twin = twin_keys(rig.axes[owner].twin or {}, posterior)
    if posterior and "inertia" in rig.axes[owner].emulator:
        twin = {key: value for key, value in twin.items() if key not in posterior.fitted}
        twin["inertia"] = rig.axes[owner].emulator["inertia"]
    shared = {key: value for key, value in twin.items() if key in Rigid.model_fields and key != "kind"}
    if twin.get("kind", "rigid") != "rigid":  # a user's own twin may mean something else by these
        shared = {key: value for key, value in shared.items() if key not in LOAD}
    if "inertia" not in shared | axis.emulator:
        with rig.document.locating("axes", name):
            raise ConfigError(
                "is missing. An emulated axis needs its twin's inertia, or one under `emulator:`.", "twin"
            )
    keys = emulator_keys(axis.emulator_config)
    factory = axis.emulator_config.factory_settings if axis.emulator.get("settings") == "factory" else {}
    return rig.document.validate(keys, ("axes", name, "emulator"), {**shared, **factory, **axis.emulator})


def wire_emulated_link(program: Program, rig: Rig, name: str, lookahead_ns: int) -> Memory:
    """Returns the emulator's port. Frames that will have crossed the wire within `lookahead_ns` are taken now."""
    link, axes, label = rig.links[name], rig.axes_on(name), f"{name}:emulator"
    ends = rig.ends_of(name)
    port = program.memory(Port, descriptor=-1, framing=ends.device_state)
    received, commands, replies, leaving = (program.queue(_FRAMES_PER_TICK) for _ in range(4))
    wire = vars(link.wire()) | {"lookahead_ns": lookahead_ns}
    duplex = bool(wire["bits_per_byte"])

    def cross(way: str, fresh: Memory, due: Memory, capacity: int) -> None:
        bus = f"{label}.{way if duplex else 'bus'}."
        timing = wire | {"batch_ns": 1e9 * link.emulated_batch_s if way == "up" else 0.0}
        program.add(f"{label}.{way}", transport.cross_wire, "", bus, timing, [fresh, program.queue(capacity), due])

    program.add(f"{label}.receive", ends.device.receive, memories=[port, received])
    cross("down", received, commands, max(ADAPTER_QUEUE_FRAMES, 16 * len(axes)))
    for axis in axes:
        wire_devices(program, rig, axis, commands, replies)
    for sensor in (member for member in rig.members_on(name) if member in rig.sensors):
        wire_emulated_sensor(program, rig, sensor, _true_motion(program, rig, rig.shaft_of(sensor)), replies)
    cross("up", replies, leaving, _FRAMES_PER_TICK)
    program.add(f"{label}.transmit", ends.device.transmit, memories=[port, leaving])
    return port


def wire_devices(
    program: Program, rig: Rig, name: str, commands: Memory, replies: Memory, load_torque: str | None = None
) -> None:
    """One axis's firmware and motor."""
    settings = emulator_settings(rig, name)
    inbox, outbox = _wire_firmware(program, rig, name, commands, settings)
    _wire_motor(program, rig, name, settings, load_torque)
    _wire_supply(program, name, settings)
    _wire_replies(program, rig, name, inbox, outbox, replies, settings)


def wire_simulated(program: Program, rig: Rig, name: str, mode: Mode, commands: Memory, replies: Memory) -> None:
    """A twin stands in for an axis. This comes first in the tick, and works on the commands of the tick before."""
    program.add(f"{name}:clear", transport.clear_queues, memories=[replies, replies])
    if name in rig.sensors:
        wire_emulated_sensor(program, rig, name, _true_motion(program, rig, rig.shaft_of(name)), replies)
        return
    settings = EmulatorConfig()
    inbox, outbox = _wire_firmware(program, rig, name, commands, settings)
    program.set(emulator_row(name, "motor.temperature"), math.nan)
    if rig.axes[name].shaft:
        _wire_coupled_motor(program, rig, name, emulator_settings(rig, name))
    else:
        asked = prefixed(emulator_row(name, "asked."), DRIVE_INPUTS)
        asked["fed_time"] = program.set(emulator_row(name, "asked.fed_time"), math.inf)
        label, load = emulator_row(name, "motor"), _load_on(program, rig, name)
        wire_model(program, rig, name, label, asked, math.inf, load, draw=drive_gains(rig, name, mode))
    _wire_replies(program, rig, name, inbox, outbox, replies, settings)


def _true_motion(program: Program, rig: Rig, axis: str) -> dict[str, str]:
    """A twin has no encoder to err. A shaft that is not in this program stands still."""
    true = emulator_row(axis, "motor.true_" if rig.axes[axis].link else "motor.")
    rows = prefixed(true, ("position", "velocity")) | {"torque": emulator_row(axis, "motor.torque")}
    return {field: program.default(row, 0.0) for field, row in rows.items()}


def _load_on(program: Program, rig: Rig, axis: str) -> str:
    coupled = rig.coupled_to(axis)
    return program.default(
        emulator_row(coupled, "motor.torque") if coupled else emulator_row(axis, "asked.load_torque"), 0.0
    )


def _constants(rig: Rig, name: str, settings: EmulatorConfig) -> dict[str, float]:
    axis = rig.axes[name]
    watchdog_s = axis.watchdog if settings.watchdog is None else settings.watchdog
    return {
        "axis": list(rig.axes).index(name),
        "watchdog_s": watchdog_s or math.inf,
        **axis.firmware_constants(settings),
    }


def _wire_supply(program: Program, name: str, settings: Motor) -> None:
    own = emulator_row(name, "")
    reads = prefixed(f"{own}motor.", ("torque", "velocity")) | {"source_voltage": f"{own}bus_voltage"}
    program.add(f"{own}supply", supply, reads, f"{own}supply.", {key: getattr(settings, key) for key in SUPPLY})


def _sense(program: Program, name: str, axis: Driver, label: str, settings: EmulatorConfig) -> None:
    own = emulator_row(name, "")
    reads = prefixed(own, device.KNOBS) | prefixed(f"{own}motor.", MOTOR) | {"origin": f"{own}firmware.origin"}
    if isinstance(settings, Motor):
        reads["bus_voltage"] = program.set(f"{own}supply.voltage", device.KNOBS["bus_voltage"])
    program.add(own + label, device.sense_motor, reads, f"{own}sensed.", {"ratio": axis.ratio})
    if isinstance(settings, Motor):
        noise = {"rms": settings.torque_noise_rms(axis.limits.torque) / axis.gear_ratio, "stream": stream_of(0, own)}
        program.add(f"{own}{label}.noise", device.add_current_noise, f"{own}firmware.", f"{own}sensed.", noise)
    if axis.role == "served":
        told = {field: program.default(f"{own}reported_{field}", math.nan) for field in REPORTED}
        told["origin"], gear = program.default(f"{name}:origin", 0.0), {"ratio": axis.ratio}
        program.add(f"{own}{label}.misreport", device.misreport, told, f"{own}sensed.", gear, phases=Phase.RUNNING)


def _wire_firmware(
    program: Program, rig: Rig, name: str, commands: Memory, settings: EmulatorConfig
) -> tuple[Memory, Memory]:
    axis, own = rig.axes[name], emulator_row(name, "")
    blocks = axis.blocks()
    for knob, value in device.KNOBS.items():
        program.set(own + knob, value)
    inbox, outbox = (program.queue(_FRAMES_PER_TICK if axis.link else 16) for _ in range(2))
    board = prefixed(f"{own}sensed.", ("booting", "deaf", "muted")) | {"restart": f"{own}firmware.restart"}
    booting = {"boot_time": settings.boot_time, "cold": axis.needs_arming}
    program.add(f"{own}power", device.supply_power, own, board, booting)
    _sense(program, name, axis, "sense", settings)
    program.add(f"{own}listen", transport.pass_frames, {"blocked": board["deaf"]}, memories=[commands, inbox])
    tables = [program.values(table) for table in axis.firmware_tables(settings)][: len(blocks.firmware.memories) - 2]
    constants = _constants(rig, name, settings)
    program.add(
        f"{own}firmware", blocks.firmware, f"{own}sensed.", f"{own}firmware.", constants, [inbox, outbox, *tables]
    )
    program.add(f"{own}gear", device.drive_motor, f"{own}firmware.", f"{own}asked.", {"ratio": axis.ratio})
    return inbox, outbox


def _wire_motor(program: Program, rig: Rig, name: str, settings: Motor, load_torque: str | None) -> None:
    axis, own = rig.axes[name], emulator_row(name, "")
    program.set(f"{own}motor.temperature", settings.ambient_temperature)
    if axis.shaft:
        _wire_coupled_motor(program, rig, name, settings)
        return
    for prefix, share in (("", 1 - settings.encoder_slip), ("true_", 1)):
        program.set(f"{own}motor.{prefix}position", share * settings.position)
        program.set(f"{own}motor.{prefix}velocity", share * settings.velocity)
    reads = _asked(program, rig, name) | {"load_torque": load_torque or _load_on(program, rig, name)}
    reads["braked"] = program.set(f"{own}is_held", bool(axis.stop.brake))
    numbers = {**settings.motor_numbers(axis.limits.torque), **axis.loop_gains(Mode.VELOCITY)}
    numbers["stream"] = stream_of(0, f"{own}encoder")
    program.add(f"{own}motor", motor, reads, f"{own}motor.", numbers, catches_up=True)


def _wire_coupled_motor(program: Program, rig: Rig, name: str, settings: Motor) -> None:
    shaft = _true_motion(program, rig, str(rig.axes[name].shaft))
    reads = _asked(program, rig, name) | {f"shaft_{field}": row for field, row in shaft.items()}
    program.add(emulator_row(name, "motor"), coupled_motor, reads, emulator_row(name, "motor."), settings.numbers())


def _asked(program: Program, rig: Rig, name: str) -> dict[str, str]:
    asked = prefixed(emulator_row(name, "asked."), DRIVE_INPUTS)
    program.set(asked["tapers"], rig.axes[name].tapers_torque)
    program.default(asked["load_torque"], 0.0)
    return asked


def _wire_replies(
    program: Program, rig: Rig, name: str, inbox: Memory, outbox: Memory, replies: Memory, settings: EmulatorConfig
) -> None:
    axis, own = rig.axes[name], emulator_row(name, "")
    if axis.stop.brake:
        braked = {"braked": program.set(f"{own}braked", 1.0), "enabled": f"{own}asked.enabled"}
        held = _true_motion(program, rig, name) | {"is_held": f"{own}is_held"}
        program.add(f"{own}brake", device.hold_shaft, braked, held)
    if report := axis.blocks().report:
        _sense(program, name, axis, "sense_again", settings)
        reads = prefixed(f"{own}sensed.", FIRMWARE_INPUTS)
        reads |= {f"firmware_{field}": f"{own}firmware.{field}" for field in axis.blocks().firmware.writes}
        program.add(f"{own}report", report, reads, "", _constants(rig, name, settings), [outbox])
    program.add(f"{own}speak", transport.pass_frames, {"blocked": f"{own}sensed.muted"}, memories=[outbox, replies])
    program.add(f"{own}tidy", transport.clear_queues, memories=[inbox, outbox])
