"""Consistency checks between the links, axes, sensors and actions of a rig."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from twinrig.config.document import suggest
from twinrig.config.units import dimension_of
from twinrig.loop.axis import MEASURED, Mode
from twinrig.schema.action import Action
from twinrig.sdk.bus import BusDriver, BusSetup
from twinrig.sdk.driver import Driver
from twinrig.sdk.instrument import Instrument
from twinrig.sdk.link import Link
from twinrig.sdk.scpi import ScpiAddress
from twinrig.sdk.sensor import MEASURANDS, Sensor
from twinrig.util.errors import ConfigError

Links = Mapping[str, Link]
Axes = Mapping[str, Driver]
Sensors = Mapping[str, Sensor]


def check_known(name: str | None, known: Mapping[str, object], section: str, *where: str) -> None:
    """Raise ConfigError unless `name` is defined under the rig's key `section`."""
    if name not in known:
        problem = "is missing" if name is None else f"is {name}, which is not under `{section}:`"
        raise ConfigError(f"{problem}. {suggest(name or '', known)}", *where)


def check_sharing(links: Links, axes: Axes, sensors: Sensors) -> None:
    """Refuse two links on one port, two drives at one address, and two protocols on one serial line."""
    ports: dict[str, str] = {}
    for name, link in links.items():
        if link.port_name and ports.setdefault(link.port_name, name) != name:
            raise ConfigError(
                f"is also the channel of {ports[link.port_name]}. Use one link.", "links", name, "channel"
            )
    addresses: dict[tuple[str, str], str] = {}
    for name, axis in axes.items():
        if axis.link and (first := addresses.setdefault((axis.link, axis.address), name)) != name:
            raise ConfigError(f"has the same address on {axis.link} as {first}. Give each its own.", "axes", name)
    protocols: dict[str, tuple[str, str]] = {}
    members = [("axes", name, axis.link, axis.driver) for name, axis in axes.items() if axis.link]
    members += [("sensors", name, sensor.link, name) for name, sensor in sensors.items() if sensor.link]
    for section, name, link_name, protocol in members:
        first, first_protocol = protocols.setdefault(link_name, (name, protocol))
        if links[link_name].carries == "bytes" and first_protocol != protocol:
            raise ConfigError(
                f"is {link_name}, a serial line that {first} already uses. Give each its own.", section, name, "link"
            )


def check_instruments(links: Links, sensors: Sensors, actions: Mapping[str, Action], is_virtual: bool) -> None:
    """Check each instrument's port. Sensors and actions may share one, if they agree on its settings."""
    users: list[tuple[str | None, object, tuple[str, ...]]] = []
    link_ports = {_port_name(link.port_name): name for name, link in links.items() if link.port_name}
    for name, sensor in sensors.items():
        if not (isinstance(sensor, Instrument) and sensor.port):
            continue
        if is_virtual:
            raise ConfigError("names a port, which needs `clock: realtime`. Or delete it.", "sensors", name, "port")
        if sensor.port_name and (link := link_ports.get(sensor.port_name)):
            raise ConfigError(f"is also the channel of the link {link}. Give each its own.", "sensors", name, "port")
        users.append((sensor.port_name, sensor, ("sensors", name)))
    users += [
        (_port_name(one.scpi.port), one.scpi, ("actions", name, "scpi")) for name, one in actions.items() if one.scpi
    ]
    for port, user, where in users:
        _, first, (section, first_name, *_) = next(other for other in users if other[0] == port)
        for key in ("baudrate", "termination") if port and section == "sensors" else ():
            if getattr(user, key, None) != (value := getattr(first, key, None)):
                raise ConfigError(f"must be {value}, as for the sensor {first_name} on the same port.", *where, key)


def _port_name(port: str) -> str | None:
    with suppress(ConfigError):
        return ScpiAddress.parse(port).name
    return None


def set_up_bus(links: Links, axes: Axes, driver: BusDriver) -> BusSetup:
    """Call `setup` for all the axes that have this one's driver and link. Raises ConfigError."""
    peers = {
        number: axis
        for number, axis in enumerate(axes.values())
        if isinstance(axis, BusDriver) and (axis.link, axis.driver) == (driver.link, driver.driver)
    }
    return peers[min(peers)].setup(links[str(driver.link)], peers)


def check_buses(links: Links, axes: Axes) -> None:
    """Let each driver that owns a link check its axes together. Its error names an axis by its number."""
    for driver in {(axis.link, axis.driver): axis for axis in axes.values() if isinstance(axis, BusDriver)}.values():
        try:
            set_up_bus(links, axes, driver)
        except ConfigError as error:
            number, *keys = error.where or (list(axes.values()).index(driver),)
            raise ConfigError(str(error), "axes", list(axes)[int(number)], *keys) from None


def check_roles(links: Links, axes: Axes, sensors: Sensors, served_sensors: Collection[str]) -> None:
    """Check each axis's `role`. All axes on a link need the same one, since it applies to the whole link."""
    members: dict[str, Driver | Sensor] = {**axes, **sensors}
    for name, axis in axes.items():
        where = ("axes", name)
        for key in ("ecu_link", "gateway_allows"):
            if getattr(axis, key) and axis.role != "gateway":
                raise ConfigError("can be used only with `role: gateway`. Delete it.", *where, key)
        if axis.role != "driven" and not axis.link:
            raise ConfigError(f"is {axis.role}, which needs a driver with a link.", *where, "role")
        if axis.role == "gateway":
            check_known(axis.ecu_link, links, "links", *where, "ecu_link")
            if links[str(axis.ecu_link)].carries != links[str(axis.link)].carries:
                raise ConfigError(f"must be the same kind of link as {axis.link}: CAN or serial.", *where, "ecu_link")
            axis.check_link(links[str(axis.ecu_link)])
        if axis.role != "driven":
            _check_external_axis(axis, *where)
        if axis.role == "gateway" and not axis.blocks().mark_hazards:
            cause = f"is gateway, but the {axis.driver} driver cannot tell which frames to block."
            raise ConfigError(f"{cause} Use `role: observed`.", *where, "role")
        if axis.role == "observed" and links[str(axis.link)].carries != "can":
            raise ConfigError("is observed, but only a CAN bus can be monitored. Use a gateway.", *where, "role")
        for key in ("truth", "shaft") if axis.role == "served" else ():
            if getattr(axis, key) or name in (other.shaft for other in axes.values()):
                raise ConfigError("cannot be used on a served axis, whose motor is a model. Delete it.", *where, key)
        for other_name, other in members.items():
            if other_name in served_sensors and axis.role == "served":
                continue
            if other_name in served_sensors and other.link == axis.link:
                problem = f"is {axis.link}, but the sensor is served and {name} is not. Give it another link."
                raise ConfigError(problem, "sensors", other_name, "link")
            other_controller_link = getattr(other, "controller_link", None)
            has_same_role = getattr(other, "role", None) == axis.role and other_controller_link == axis.controller_link
            shares_drive_link = other.link == axis.link and other_name in axes
            shares_controller_link = axis.controller_link and axis.controller_link in (
                other.link,
                other_controller_link,
            )
            is_conflict = not has_same_role if shares_drive_link else shares_controller_link
            if is_conflict and axis.role != "driven":
                raise ConfigError(
                    f"shares a link with {other_name}, so they need the same role and links.", *where, "role"
                )
        if axis.ecu_link and axis.ecu_link == axis.link:
            raise ConfigError("is the drive's own link. A gateway needs two links.", *where, "ecu_link")
    to_controller = {axis.controller_link for axis in axes.values()} | {sensors[name].link for name in served_sensors}
    for name, link in links.items():
        if link.alias and (link.channel or name not in to_controller):
            raise ConfigError(
                "is only for a link to an external controller that has no channel. Delete it.", "links", name, "alias"
            )


def _check_external_axis(axis: Driver, *where: str) -> None:
    """Refuse the keys that cannot work when an external controller commands the axis."""
    if reason := axis.driven_only_reason:
        raise ConfigError(f"is {axis.role}, which {axis.driver} does not support: {reason}. Use CAN.", *where, "role")
    if axis.stop.brake:
        cause = "needs `role: driven`: an external controller could disable the drive while the brake is released."
        raise ConfigError(f"{cause} Let that controller operate the brake.", *where, "stop", "brake")
    for key in ("configure", "snapshot", "serial_number") if axis.role == "observed" else ():
        if getattr(axis, key):
            raise ConfigError("needs frames to be sent, but this axis is only observed. Delete it.", *where, key)


def check_shafts(links: Links, axes: Axes, sensors: Sensors, *, is_substituted: bool = False) -> None:
    """Check the motors that share a shaft, the reference sensors, and the axes of emulated sensors."""

    def is_real(member: Driver | Sensor) -> bool:
        return bool(member.link and links[member.link].channel)

    for name, axis in axes.items():
        if axis.shaft:
            check_known(axis.shaft, axes, "axes", "axes", name, "shaft")
            if axes[axis.shaft].shaft or [other.shaft for other in axes.values()].count(axis.shaft) > 1:
                raise ConfigError(
                    "would put more than two motors, or one twice, on a shaft. Keep one.", "axes", name, "shaft"
                )
            if axis.is_linear != axes[axis.shaft].is_linear:
                raise ConfigError("joins a linear axis and a rotary one. Give both a `lead`.", "axes", name, "shaft")
            if is_real(axis) != is_real(axes[axis.shaft]) or bool(axis.link) != bool(axes[axis.shaft].link):
                raise ConfigError(
                    "joins two motors that are not both real, emulated or simulated.", "axes", name, "shaft"
                )
        if axis.truth:
            check_known(axis.truth, sensors, "sensors", "axes", name, "truth")
            if isinstance(sensors[axis.truth], Instrument):
                cause = f"is {axis.truth}, which is polled outside the tick, so a stop could not rely on it."
                raise ConfigError(f"{cause} Delete it, and give that sensor `limits`.", "axes", name, "truth")
            signals = sensors[axis.truth].signal_units
            shared = [field for field in ("position", "velocity", "torque") if field in signals]
            if not shared or any(
                dimension_of(signals[field]) != dimension_of(axis.unit(MEASURED[field])) for field in shared
            ):
                position = "a length" if axis.is_linear else "an angle"
                raise ConfigError(
                    f"is {axis.truth}, which must have a signal called position ({position}), velocity or torque.",
                    "axes",
                    name,
                    "truth",
                )
    for name, sensor in sensors.items():
        if sensor.axis:
            check_known(sensor.axis, axes, "axes", "sensors", name, "axis")
        shaft = axes[shaft_of(name, sensor, axes)]
        if isinstance(sensor, Instrument):
            if not (sensor.port or is_substituted) and is_real(shaft) and shaft.role != "served":
                cause = "is missing, so the instrument is emulated, but its axis is not."
                raise ConfigError(f"{cause} Give its address.", "sensors", name, "port")
        elif sensor.supplies and (shaft.role == "served" or not MEASURANDS.keys() & sensor.signal_units.keys()):
            continue  # it needs only the plant
        elif not is_real(sensor) and (is_real(shaft) or not shaft.link):
            raise ConfigError(
                "names no port, so it is emulated, but its axis is not. Give a channel.", "sensors", name, "link"
            )


def shaft_of(name: str, sensor: Sensor, axes: Axes) -> str:
    """Return the axis whose motion an emulated sensor reports."""
    return sensor.axis or next((axis for axis in axes if axes[axis].truth == name), next(iter(axes)))


def check_stops(axes: Axes) -> None:
    """Check that each drive can damp or hold as its `stop` says."""
    for name, axis in axes.items():
        stop, where = axis.stop, ("axes", name, "stop")
        if stop.kd and Mode.IMPEDANCE not in axis.modes:
            problem = f"is damp, which needs an impedance mode, and this {axis.driver} axis has none."
            raise ConfigError(
                f"{problem} Some drives need `kp` and `kd` in the rig for it. Or use `hold`.", *where, "method"
            )
        if stop.kd and stop.kd > (most := axis.greatest_gain("kd")):
            raise ConfigError(f"is {stop.kd:g}, but the axis allows at most {most:g}. Lower it.", *where, "kd")
        if stop.method == "hold" and not axis.hold_mode:
            raise ConfigError(f"is hold, which this {axis.driver} axis cannot do. Use `brake`.", *where, "method")


def check_actions(actions: Mapping[str, Action], last_resort: str | None, axes: Axes) -> None:
    """Check each axis's park position and holding brake, and the names that actions use and are used by."""
    for name, axis in axes.items():
        park, brake, where = axis.stop.park, axis.stop.brake, ("axes", name, "stop")
        if axis.needs_last_resort and axis.is_controlled and not last_resort:
            cause = f"is missing, and {name} has no watchdog that is known to stop it if the host dies."
            raise ConfigError(f"{cause} Name an action that cuts its power.", "last_resort")
        for key in ("engage", "release") if brake else ():
            check_known(getattr(brake, key), actions, "actions", *where, "brake", key)
        if axis.stop.has_load and axis.stop.method in ("coast", "damp"):
            raise ConfigError("needs `method: brake`, so that the drive holds the load.", *where)
        if axis.stop.has_load and not (axis.hold_mode and Mode.VELOCITY in axis.modes):
            fix = "Delete it, and hold the load with a fail-safe brake."
            cause = f"needs a drive that can hold a load still, and this {axis.driver} axis cannot."
            raise ConfigError(f"{cause} {fix}", *where, "brake" if brake else "park")
        if park and (axis.origin == "start" or axis.truth):
            raise ConfigError("needs the drive's own origin. Delete the axis's `origin` and `truth`.", *where, "park")
        if park and not (
            park.velocity < axis.limits.velocity and axis.limits.position[0] <= park.position <= axis.limits.position[1]
        ):
            raise ConfigError("is beyond the axis's limits. Change its position or velocity.", *where, "park")
    if last_resort:
        check_known(last_resort, actions, "actions", "last_resort")
    for name, action in actions.items():
        if name == "rearm":
            raise ConfigError("has the name of a built-in step. Rename it.", "actions", name)
        if action.axis:
            check_known(action.axis, axes, "axes", "actions", name, "axis")
