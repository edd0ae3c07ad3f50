"""The wiring of a link's emulated end: the adapter, the wire, and each axis's firmware and motor."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import create_model

from twinrig.config.motion import reading_axis
from twinrig.graph.axis.rows import AxisRows, EmulatorRows
from twinrig.graph.axis.sensors import modelled_signals, wire_emulated_sensor
from twinrig.graph.emulation import device
from twinrig.graph.emulation.twins import actuator_of, drive_gains, follow_mode_gains, wire_delay, wire_model
from twinrig.graph.link.bus import BusWiring
from twinrig.graph.plant.wiring import Actuator, PlantWiring, start_position
from twinrig.loop.axis import FIRMWARE_INPUTS, MOTOR, Mode
from twinrig.loop.instance import Memory
from twinrig.loop.io import transport
from twinrig.loop.io.stream import Port
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program
from twinrig.loop.random import stream_of
from twinrig.models.plants.joint import refuse_plant_keys
from twinrig.models.plants.mechanics import LOAD
from twinrig.models.plants.motor import SUPPLY, Motor, coupled_motor, motor, supply
from twinrig.models.plants.rigid import Rigid
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.schema.rig import Rig, twin_keys
from twinrig.sdk.driver import Driver, EmulatorConfig
from twinrig.sdk.fault import REPORTED
from twinrig.sdk.plant import FRICTIONS, JOINT_PARAMETERS, NOT_REPLACEABLE
from twinrig.util.errors import ConfigError

_ADAPTER_QUEUE_FRAMES = 63  # as in common serial CAN adapters
_FRAMES_PER_TICK = 256


def emulator_row(axis: str, name: str) -> str:
    """Return an emulator's row by name: an override, `firmware.*` or `motor.*`."""
    return EmulatorRows(axis).row(name)


@cache
def _settings_model(emulator_config: type[EmulatorConfig]) -> Any:
    return create_model("Emulator", __base__=(emulator_config, Motor))


def emulator_settings(rig: Rig, name: str) -> Any:
    """Return the settings of an emulated axis, as a model that is both its driver's `EmulatorConfig` and a `Motor`.

    Keys that `emulator:` leaves out come from the twin, except the delay, which the wire and the firmware produce. An
    emulator that states its own inertia takes no fitted value, or the twin would be validated against its own fit.
    """
    axis = rig.axes[name]
    owner = axis.shaft if axis.shaft and not axis.twin else name
    posterior = rig.posteriors.get(owner)
    twin = twin_keys(rig.axes[owner].twin or {}, posterior)
    if posterior and "inertia" in rig.axes[owner].emulator:
        twin = {key: value for key, value in twin.items() if key not in posterior.fitted}
        twin["inertia"] = rig.axes[owner].emulator["inertia"]
    shared = {key: value for key, value in twin.items() if key in Rigid.model_fields and key != "kind"}
    if twin.get("kind", "rigid") != "rigid":  # a user's own twin may give these keys another meaning
        shared = {key: value for key, value in shared.items() if key not in LOAD}
    is_joint = rig.is_in_plant(name)
    if "inertia" not in shared | axis.emulator and not is_joint:
        with rig.document.locating("axes", name):
            raise ConfigError(
                "is missing. An emulated axis needs its twin's inertia, or one under `emulator:`.", "twin"
            )
    model = _settings_model(axis.emulator_config)
    factory = axis.emulator_config.factory_settings if axis.emulator.get("settings") == "factory" else {}
    path, given = ("axes", name, "emulator"), {**shared, **factory, **axis.emulator}
    if is_joint:
        given["inertia"] = axis.emulator.get("inertia", f"1 {axis.unit('kg*m^2')}")
    with reading_axis(axis.travel_m_per_rad):
        settings = rig.document.validate(model, path, given)
    if not is_joint:
        return settings
    with rig.document.locating(*path):
        refuse_plant_keys(settings)
        for key in given.keys() & {"position", "velocity"}:
            raise ConfigError("cannot be used on a joint of the plant. Give the plant's `keyframe`.", key)
        for key in axis.emulator.keys() & FRICTIONS if rig.plant and not rig.plant.own_values(name) else ():
            raise ConfigError(NOT_REPLACEABLE, key)
    own = {key: getattr(rig.twins[name], key) for key in JOINT_PARAMETERS if key not in axis.emulator}
    return settings.model_copy(update=own)


def wire_emulated_link(program: Program, rig: Rig, name: str, lookahead_ns: int, plant: PlantWiring) -> Memory:
    """Emulate a link and all devices on it, and return the emulator's port.

    Frames that will have crossed the wire within `lookahead_ns` are delivered now.
    """
    link, axes, label = rig.links[name], rig.axes_on(name), f"{name}:emulator"
    ends = rig.ends_of(name)
    port = program.memory(Port, descriptor=-1, framing=ends.device_state)
    received, commands, replies, leaving = (program.queue(_FRAMES_PER_TICK) for _ in range(4))
    wire = vars(link.wire()) | {"lookahead_ns": lookahead_ns}
    duplex = rig.is_full_duplex(name)

    def cross_wire(direction: str, fresh: Memory, due: Memory, capacity: int) -> None:
        bus = f"{label}.{direction if duplex else 'bus'}."
        timing = wire | {"batch_ns": 1e9 * link.emulated_batch_s if direction == "up" else 0.0}
        timing |= {"is_reply": direction == "up", "collides": direction == "down" and ends.is_half_duplex}
        program.add(
            f"{label}.{direction}", transport.cross_wire, "", bus, timing, [fresh, program.queue(capacity), due]
        )

    program.add(f"{label}.receive", ends.device.receive, memories=[port, received])
    cross_wire("down", received, commands, max(_ADAPTER_QUEUE_FRAMES, 16 * len(axes)))
    for axis in axes:
        wire_emulated_drive(program, rig, axis, commands, replies, plant)

    def send_replies() -> None:
        BusWiring(program, rig, list(axes), label, None, _FRAMES_PER_TICK).combine_replies(replies)
        for sensor in (member for member in rig.members_on(name) if member in rig.sensors):
            wire_emulated_sensor(program, rig, sensor, measured_rows(program, rig, sensor), replies)
        cross_wire("up", replies, leaving, _FRAMES_PER_TICK)
        program.add(f"{label}.transmit", ends.device.transmit, memories=[port, leaving])

    plant.then(send_replies)
    return port


def plant_behind(program: Program, rig: Rig, links: Iterable[str]) -> PlantWiring:
    """Return the builder of the plant that the emulated drives on these links move."""
    return PlantWiring.of(program, rig, [axis for link in links for axis in rig.axes_on(link)])


def wire_emulated_drive(
    program: Program,
    rig: Rig,
    name: str,
    commands: Memory,
    replies: Memory,
    plant: PlantWiring,
    load_torque: str | None = None,
) -> None:
    """Emulate one axis's firmware, motor and supply."""
    settings = emulator_settings(rig, name)
    inbox, outbox = _wire_firmware(program, rig, name, commands, settings)
    _wire_motor(program, rig, name, settings, plant, load_torque)
    plant.then(lambda: _wire_supply(program, rig, name, settings))
    plant.then(lambda: _wire_replies(program, rig, name, inbox, outbox, replies, settings))


def wire_simulated(
    program: Program, rig: Rig, name: str, modes: Sequence[Mode], commands: Memory, replies: Memory, plant: PlantWiring
) -> None:
    """Replace an axis with its twin, or simulate a sensor. This runs first, on the previous tick's commands."""
    program.add(f"{name}:clear", transport.clear_queues, memories=[replies, replies])
    if name in rig.sensors:
        plant.then(lambda: wire_emulated_sensor(program, rig, name, measured_rows(program, rig, name), replies))
        return
    rows, settings = EmulatorRows(name), EmulatorConfig()
    inbox, outbox = _wire_firmware(program, rig, name, commands, settings)
    program.set(rows.motor.row("temperature"), math.nan)
    if rig.axes[name].shaft:
        _wire_coupled_motor(program, rig, name, emulator_settings(rig, name))
    else:
        command = rows.motor_command.wiring(DRIVE_INPUTS)
        command["fed_time"] = program.set(rows.motor_command.row("fed_time"), math.inf)
        load, gains = _load_torque_row(program, rig, name), drive_gains(rig, name, max(modes))
        label = rows.label("motor")
        program.set(rows.motor.row("position"), start_position(rig, name))
        if rig.is_in_plant(name):
            delayed = wire_delay(program, rig, name, label, command, math.inf, None)
            plant.drive(
                name, replace(actuator_of(rig, name, label, delayed, gains), is_braked=_brake_row(program, rig, name))
            )
        else:
            wire_model(program, rig, name, label, command, math.inf, load, overrides=gains)
        plant.then(lambda: follow_mode_gains(program, rig, name, label, modes))
    plant.then(lambda: _wire_replies(program, rig, name, inbox, outbox, replies, settings))


def _brake_row(program: Program, rig: Rig, name: str) -> str:
    return program.set(EmulatorRows(name).is_held, bool(rig.axes[name].stop.brake))


def measured_rows(program: Program, rig: Rig, sensor: str) -> dict[str, str]:
    """Return the row that an emulated sensor reads for each of `MEASURANDS`. One that it does not measure is 0."""
    axis, modelled = rig.shaft_of(sensor), modelled_signals(rig, sensor)
    rows, filler = EmulatorRows(axis), EmulatorRows(sensor).row("filler")
    others = {"voltage": rows.bus_voltage} | rows.supply.wiring(["current"]) | rows.motor.wiring(["temperature"])
    return _shaft_rows(program, rig, axis) | {
        field: program.default(row, math.nan) if field in modelled else program.set(filler, 0.0)
        for field, row in others.items()
    }


def _shaft_rows(program: Program, rig: Rig, axis: str, *, beyond_gear: bool = True) -> dict[str, str]:
    """Return the rows of a shaft's actual motion. A shaft that is not in this program stands still."""
    rows = EmulatorRows(axis)
    motion = rows.shaft if rig.axes[axis].link else rows.motor  # a twin has no encoder errors
    wiring = motion.wiring(("position", "velocity")) | rows.motor.wiring(["torque"])
    if rig.axes[axis].link and beyond_gear:
        wiring["position"] = rows.motor.row("output_position")
    if coupled := rig.coupled_to(axis):  # a torque sensor sits between the two motors
        wiring["torque"] = EmulatorRows(coupled).motor.row("reaction_torque")
    return {field: program.default(row, 0.0) for field, row in wiring.items()}


def _load_torque_row(program: Program, rig: Rig, axis: str) -> str:
    coupled = rig.coupled_to(axis)
    row = EmulatorRows(coupled).motor.row("torque") if coupled else EmulatorRows(axis).motor_command.row("load_torque")
    return program.default(row, 0.0)


def _firmware_constants(rig: Rig, name: str, settings: EmulatorConfig) -> dict[str, float]:
    axis = rig.axes[name]
    watchdog_s = axis.watchdog if settings.watchdog is None else settings.watchdog
    return {
        "axis": list(rig.axes).index(name),
        "watchdog_s": watchdog_s or math.inf,
        **axis.firmware_constants(settings),
    }


def _wire_supply(program: Program, rig: Rig, name: str, settings: Motor) -> None:
    rows, axis = EmulatorRows(name), rig.axes[name]
    torque_per_a = axis.gear_ratio * (getattr(settings, "torque_constant", None) or axis.torque_per_ampere or 0.0)
    if settings.winding_resistance and not torque_per_a:
        path = ("axes", name, "emulator", "winding_resistance")
        raise rig.document.error(path, "needs the motor's current, which this rig does not give. Delete it.")
    reads = rows.motor.wiring(("torque", "velocity", "temperature")) | {"source_voltage": rows.source_voltage}
    parameters = {key: getattr(settings, key) for key in (*SUPPLY, "gain", "ambient_temperature")}
    parameters["copper_loss"] = 1.5 * settings.winding_resistance / (torque_per_a or 1.0) ** 2
    program.add(rows.label("supply"), supply, reads, rows.supply.prefix, parameters)


def _sense(program: Program, name: str, axis: Driver, step: str, settings: EmulatorConfig) -> None:
    """Add the steps that compute the firmware's inputs from the motor's state."""
    rows, gear = EmulatorRows(name), {"ratio": axis.ratio}
    label, sensed = rows.label(step), rows.sensed.prefix
    reads = rows.wiring(device.OVERRIDES) | rows.motor.wiring(MOTOR) | rows.firmware.wiring(["origin"])
    if isinstance(settings, Motor):
        reads["bus_voltage"] = program.set(rows.bus_voltage, device.OVERRIDES["bus_voltage"])
    program.add(label, device.sense_motor, reads, sensed, gear)
    if isinstance(settings, Motor):
        rms = settings.torque_noise_rms(axis.limits.torque) / axis.gear_ratio
        noise = {"rms": rms, "stream": stream_of(0, rows.prefix)}
        program.add(f"{label}.noise", device.add_current_noise, rows.firmware.prefix, sensed, noise)
    if axis.role == "served":
        overrides = {field: program.default(rows.reported.row(field), math.nan) for field in REPORTED}
        overrides["origin"] = program.default(AxisRows(name).origin, 0.0)
        program.add(f"{label}.misreport", device.override_sensors, overrides, sensed, gear, phases=Phase.RUNNING)


def _wire_firmware(
    program: Program, rig: Rig, name: str, commands: Memory, settings: EmulatorConfig
) -> tuple[Memory, Memory]:
    """Add the steps from the board's power to the motor's command. Return the firmware's inbox and outbox."""
    axis, rows = rig.axes[name], EmulatorRows(name)
    firmware, outputs = axis.blocks().firmware, rows.firmware.prefix
    for override, value in device.OVERRIDES.items():
        program.set(rows.row(override), value)
    inbox, outbox = (program.queue(_FRAMES_PER_TICK if axis.link else 16) for _ in range(2))
    board = rows.sensed.wiring(("booting", "deaf", "muted")) | rows.firmware.wiring(["restart"])
    boot = {"boot_time": settings.boot_time, "cold": axis.needs_arming}
    program.add(rows.label("power"), device.supply_power, rows.prefix, board, boot)
    _sense(program, name, axis, "sense", settings)
    program.add(rows.label("listen"), transport.pass_frames, {"blocked": board["deaf"]}, memories=[commands, inbox])
    tables = [program.values(table) for table in axis.firmware_tables(settings)][: len(firmware.memories) - 2]
    constants = _firmware_constants(rig, name, settings)
    program.add(rows.label("firmware"), firmware, rows.sensed.prefix, outputs, constants, [inbox, outbox, *tables])
    program.add(rows.label("gear"), device.drive_motor, outputs, rows.motor_command.prefix, {"ratio": axis.ratio})
    return inbox, outbox


def _wire_motor(
    program: Program, rig: Rig, name: str, settings: Motor, plant: PlantWiring, load_torque: str | None
) -> None:
    axis, rows = rig.axes[name], EmulatorRows(name)
    program.set(rows.motor.row("temperature"), settings.ambient_temperature)
    if axis.shaft:
        _wire_coupled_motor(program, rig, name, settings)
        return
    for motion, share in ((rows.motor, 1 - settings.encoder_slip), (rows.shaft, 1)):
        program.set(motion.row("position"), share * settings.position)
        program.set(motion.row("velocity"), share * settings.velocity)
    program.set(rows.motor.row("output_position"), settings.position)
    reads = _motor_inputs(program, rig, name) | {"load_torque": load_torque or _load_torque_row(program, rig, name)}
    reads["braked"] = _brake_row(program, rig, name)

    def numbers(model: Any) -> dict[str, float]:
        stream = stream_of(0, rows.row("encoder"))
        own = model.motor_numbers(axis.limits.torque)
        own |= {key: own[key] / (axis.travel_m_per_rad or 1.0) for key in ("encoder_counts", "cogging_periods")}
        return {**own, **axis.loop_gains(Mode.VELOCITY), "stream": stream}

    if rig.is_in_plant(name):
        plant.drive(
            name, Actuator(rows.label("motor"), motor, reads, rows.motor, settings, numbers, True, rows.is_held)
        )
    else:
        program.add(rows.label("motor"), motor, reads, rows.motor.prefix, numbers(settings), catches_up=True)


def _wire_coupled_motor(program: Program, rig: Rig, name: str, settings: Motor) -> None:
    rows, shaft = EmulatorRows(name), _shaft_rows(program, rig, str(rig.axes[name].shaft), beyond_gear=False)
    reads = _motor_inputs(program, rig, name) | {f"shaft_{field}": row for field, row in shaft.items()}
    program.add(rows.label("motor"), coupled_motor, reads, rows.motor.prefix, settings.numbers())


def _motor_inputs(program: Program, rig: Rig, name: str) -> dict[str, str]:
    inputs = EmulatorRows(name).motor_command.wiring(DRIVE_INPUTS)
    program.set(inputs["tapers"], rig.axes[name].tapers_torque)
    program.default(inputs["load_torque"], 0.0)
    return inputs


def _wire_replies(
    program: Program, rig: Rig, name: str, inbox: Memory, outbox: Memory, replies: Memory, settings: EmulatorConfig
) -> None:
    """Add the steps after the motor has moved: the holding brake, the firmware's reports, and transmission."""
    axis, rows = rig.axes[name], EmulatorRows(name)
    if axis.stop.brake:
        brake = {"braked": program.set(rows.braked, 1.0)} | rows.motor_command.wiring(["enabled"])
        shaft = _shaft_rows(program, rig, name, beyond_gear=False) | {"is_held": rows.is_held}
        program.add(rows.label("brake"), device.hold_shaft, brake, shaft)
    if report := axis.blocks().report:
        _sense(program, name, axis, "sense_again", settings)
        reads = rows.sensed.wiring(FIRMWARE_INPUTS) | rows.firmware.wiring_as(
            "firmware_", axis.blocks().firmware.writes
        )
        program.add(rows.label("report"), report, reads, "", _firmware_constants(rig, name, settings), [outbox])
    is_muted = {"blocked": rows.sensed.row("muted")}
    program.add(rows.label("speak"), transport.pass_frames, is_muted, memories=[outbox, replies])
    program.add(rows.label("tidy"), transport.clear_queues, memories=[inbox, outbox])
