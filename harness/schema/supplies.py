"""The plant's signals that a rig's sensors supply."""

from collections.abc import Mapping
from typing import NamedTuple

from twinrig.config.document import suggest
from twinrig.config.units import dimension_of
from twinrig.loop.arrays import elements, sizes_of
from twinrig.schema.plant import RigPlant
from twinrig.schema.rig_validation import Axes, Links, Sensors
from twinrig.sdk.instrument import Instrument
from twinrig.sdk.sensor import Sensor
from twinrig.util.errors import ConfigError


class Supplier(NamedTuple):
    sensor: str
    field: str

    @property
    def signal(self) -> str:
        return f"{self.sensor}.{self.field}"


def find_suppliers(sensors: Sensors, plant: RigPlant | None) -> dict[str, Supplier]:
    """Return the supplier of each scalar signal, such as `plant.gyro[0]`. Raises ConfigError."""
    suppliers: dict[str, Supplier] = {}
    for name, sensor in sensors.items():
        for port, fields in sensor.supplies.items():
            where = ("sensors", name, "supplies", port)
            if not plant:
                raise ConfigError("needs a `plant` in the rig. Add one, or delete this.", *where[:-1])
            if isinstance(sensor, Instrument):
                cause = "cannot be used on an instrument, which is polled outside the tick."
                raise ConfigError(f"{cause} Delete it, and read the instrument's own signals.", *where[:-1])
            for scalar, field in zip(_scalars(port, len(fields), plant.model.signals, where), fields, strict=True):
                _check_field(sensor, field, f"plant.{scalar}", plant.model.signals[scalar], where)
                if other := suppliers.get(f"plant.{scalar}"):
                    raise ConfigError(f"is also supplied by {other.sensor}. Keep one.", *where)
                if Supplier(name, field) in suppliers.values():
                    raise ConfigError(f"names {field} again. A signal can stand for only one of the plant's.", *where)
                suppliers[f"plant.{scalar}"] = Supplier(name, field)
    return suppliers


def _scalars(port: str, count: int, units: Mapping[str, str], where: tuple[str, ...]) -> list[str]:
    sizes = sizes_of(units)
    if port not in sizes:
        raise ConfigError(f"is not a signal of the plant. {suggest(port, sizes)}", *where)
    scalars = elements(port, sizes[port]) or [port]
    if count != len(scalars):
        raise ConfigError(f"lists {count} signals, but plant.{port} has {len(scalars)}. List one for each.", *where)
    return scalars


def _check_field(sensor: Sensor, field: str, signal: str, unit: str, where: tuple[str, ...]) -> None:
    units = sensor.signal_units
    if field not in units:
        raise ConfigError(f"names {field}, which is not a signal of this sensor. {suggest(field, units)}", *where)
    if dimension_of(units[field]) != dimension_of(unit):
        given, needed = (f"is in {one}" if one else "has no unit" for one in (units[field], unit))
        raise ConfigError(f"names {field}, which {given}, but {signal} {needed}. Correct its `unit`.", *where)


def check_real_or_emulated(links: Links, axes: Axes, sensors: Sensors, plant: RigPlant) -> None:
    """Refuse an emulated supplier on a real robot, and a real one beside a simulated robot."""
    joints = [axes[name] for name in plant.model.joints]
    if any(axis.role == "served" for axis in joints):
        return  # a port then leads to the controller
    is_robot_real = all(axis.link and links[axis.link].channel for axis in joints)
    for name, sensor in sensors.items():
        if sensor.supplies and bool(links[str(sensor.link)].channel) != is_robot_real:
            if is_robot_real:
                problem = "names no port, so the sensor is emulated, but the robot is real. Give a channel."
            else:
                problem = "names a port, but the robot is simulated. Put the sensor on a link without a channel."
            raise ConfigError(problem, "sensors", name, "link")


def served_sensors(axes: Axes, sensors: Sensors) -> list[str]:
    """Return the sensors that are sent to an external controller: the suppliers of a plant whose joints are served."""
    is_served = all(axis.role == "served" for axis in axes.values() if not axis.shaft)
    return [name for name, sensor in sensors.items() if sensor.supplies and is_served]
