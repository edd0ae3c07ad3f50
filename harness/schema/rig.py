"""The schema and loader of a rig file, which describes the bench: its links, axes, sensors and actions."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PlainValidator, WithJsonSchema

from twinrig.config.document import Document
from twinrig.config.fields import Config, Duration, ExistingFile, FileVersion, Fraction, Identifier, Label, Unit
from twinrig.config.motion import reading_axis, travel_being_read
from twinrig.config.registry import find_file, load_plugin, plugins
from twinrig.config.vectors import Vectors
from twinrig.loop.axis import original_signal
from twinrig.schema import rig_validation, supplies
from twinrig.schema.action import WITHHELD, Action
from twinrig.schema.overrides import apply_overrides
from twinrig.schema.plant import RigPlant, bind_plant, check_groups, load_plant, vectors_of
from twinrig.schema.posterior import Posterior, read_posterior
from twinrig.sdk.component import Component, load_component
from twinrig.sdk.driver import Driver
from twinrig.sdk.instrument import Instrument
from twinrig.sdk.link import FramingPair, Link
from twinrig.sdk.plant import FRICTIONS, NOT_REPLACEABLE, Joint
from twinrig.sdk.sensor import Sensor
from twinrig.util.errors import ConfigError, FileError, KeyPath

Form = Literal["sim", "lockstep", "emulated"]
DEFAULT_RIG = "sim"
DIRECT = "direct"  # the driver of a simulated axis
POSTERIOR = "posterior"
_LABGRID_PORT = 20408
_USUAL_TRAVEL_M_PER_RAD = 0.01  # for the defaults of a simulated slide joint, which has no shaft
_TEXT = WithJsonSchema({"type": "string"})
_DRIVEN_ROLE = {"role": "driven", "ecu_link": None}
_KEYS_OF_TWINS_ALONE = {"delay": "Delete it, and use a `delay` fault.", "horizon": "Move it under `twin`."}
# Signal prefixes, which no axis or sensor may have as its name.
_RESERVED_NAMES = (
    "world",
    "policy",
    "time",
    "tick",
    "run",
    "fault",
    "inputs",
    "authority",
    "effect",
    "shadow",
    "fallback",
    "outside",
    "tally",
)


def _read_place_name(given: object) -> str:
    if not isinstance(given, str) or not re.fullmatch(r"\w[\w.:@/+-]*", given):
        raise ConfigError("must be the name of one place, such as bench-3. `labgrid-client places` lists them.")
    return str(given)


def read_address(given: object) -> str:
    """Return a labgrid coordinator's address as HOST:PORT. Raises ConfigError."""
    match = isinstance(given, str) and re.fullmatch(r"(\w[\w.-]*|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?", given)
    if not match or not 0 < (port := int(match[2] or _LABGRID_PORT)) < 2**16:
        raise ConfigError(f"is {given!r}; write HOST:PORT, such as labgrid.example.org:{_LABGRID_PORT}.")
    return f"{match[1]}:{port}"


def _read_client_path(given: object) -> str:
    """Resolve the path of labgrid-client. It need not exist, since `twinrig stop` and `--as` do not use it."""
    if not isinstance(given, str) or not given.strip() or not given.isprintable():
        raise ConfigError("must be the path of labgrid-client.")
    if "/" not in given:
        return str(given)
    return str(Path(getattr(given, "folder", "."), os.path.expanduser(given)).absolute())


class Place(Config):
    """The labgrid place that must be acquired before the bench is used."""

    place: Annotated[str, PlainValidator(_read_place_name), _TEXT] = Field(
        description="The full name of the place; an alias is not accepted."
    )
    coordinator: Annotated[str, PlainValidator(read_address), _TEXT] | None = Field(
        default=None, description="The coordinator's `HOST` or `HOST:PORT`; by default, the variable `LG_COORDINATOR`."
    )
    client: Annotated[str, PlainValidator(_read_client_path), _TEXT] | None = Field(
        default=None,
        description="The path of labgrid-client; by default, `TWINRIG_LABGRID_CLIENT` or the one on `PATH`.",
    )
    max_silence: Annotated[float, Unit("s", at_least=5, at_most=600)] = Field(
        default=20.0, description="How long the coordinator may go without confirming the place, from 5 s to 10 min."
    )


class Timing(Config):
    """The real-time budget. A run that exceeds it is invalid."""

    max_missed: Fraction = Field(
        default=0.01, description="The largest fraction of ticks that may miss their deadline."
    )
    max_gap: Duration = Field(default=0.05, description="The longest allowed gap between ticks.")


class RigConfig(Config):
    """A rig file. The keys of each link, axis and sensor are validated by its plugin."""

    version: FileVersion = Field(description="The version of the file format, which is 1.")
    name: Label = Field(description="The rig's name in results and reports.")
    description: str = Field(default="", description="Free text, which `twinrig list` shows.")
    clock: Literal["realtime", "virtual"] = Field(
        default="realtime",
        description="Whether ticks follow the computer's clock, or run as fast as possible in virtual time.",
    )
    links: dict[Identifier, dict[str, Any]] = Field(
        default={}, description="The buses and serial ports by name, of which one with no `channel` gets an emulator."
    )
    axes: dict[Identifier, dict[str, Any]] = Field(min_length=1, description="The motors with their drives, by name.")
    sensors: dict[Identifier, dict[str, Any]] = Field(default={}, description="The independent sensors, by name.")
    groups: dict[Identifier, Annotated[list[str], Field(min_length=1)]] = Field(
        default={}, description="Ordered lists of axes by name, whose signals are vectors."
    )
    plant: dict[str, Any] | None = Field(
        default=None, description="The mechanics behind all the axes, such as a robot's MuJoCo model."
    )
    timing: Timing = Field(default=Timing(), description="The real-time budget, beyond which a run is invalid.")
    actions: dict[Identifier, Action] = Field(
        default={}, description="Operations on the bench by name, such as a power cycle."
    )
    last_resort: str | None = Field(default=None, description="The action to run when a stop is not confirmed.")
    before_arming: str | None = Field(
        default=None, description="The action to run before the ports are opened, such as flashing firmware."
    )
    labgrid: Place | None = Field(default=None, description="The labgrid place that a real-time run must acquire.")


@dataclass(frozen=True)
class Rig:
    """A loaded and validated rig, in the form in which it is to be run."""

    document: Document
    keys: RigConfig
    links: dict[str, Link]
    axes: dict[str, Driver]
    sensors: dict[str, Sensor]
    twins: dict[str, Component]
    realtime: bool
    is_substituted: bool  # `--as` replaced the file's devices with emulators or twins
    posteriors: dict[str, Posterior]  # by axis, for calibrated twins
    overrides: Sequence[str] = ()  # the command-line assignments that change what is tested
    written_twins: Mapping[str, Component] = dataclasses.field(default_factory=dict)  # a bench's, before overrides
    plant: RigPlant | None = None
    suppliers: Mapping[str, supplies.Supplier] = dataclasses.field(default_factory=dict)  # by the plant's signal
    # A scenario's starting pose, in which simulated axes begin.
    start_positions: Mapping[str, float] = dataclasses.field(default_factory=dict)
    start_keyframe: str | None = None

    @property
    def name(self) -> str:
        return self.keys.name

    @property
    def form(self) -> str:
        """How the rig runs: sim, lockstep, emulated or bench."""
        links = [self.links[axis.link] for axis in self.axes.values() if axis.link]
        if not links:
            return "sim"
        drives = self.links_of(self.axes).values()
        return "lockstep" if not self.realtime else "bench" if any(link.channel for link in drives) else "emulated"

    @property
    def place(self) -> Place | None:
        """The labgrid place that a run must acquire. None in virtual time or with `--as`, which use no bench."""
        return self.keys.labgrid if self.realtime and not self.is_substituted else None

    @property
    def members(self) -> dict[str, Driver | Sensor]:
        """The axes and sensors, by name."""
        return {**self.axes, **self.sensors}

    @cached_property
    def vectors(self) -> Vectors:
        return vectors_of(self.keys.groups, self.plant, [name for name, axis in self.axes.items() if axis.is_linear])

    @property
    def joints(self) -> list[str]:
        """The axes that drive the plant's joints."""
        return list(self.plant.model.joints) if self.plant else []

    def modelled_joint(self, axis: str) -> Joint | None:
        """Return the axis's joint in the plant's model, unless that is a real joint among simulated ones."""
        return self.plant.model.joints.get(axis) if self.plant and axis not in self.plant.real else None

    def check_stands_alone(self, name: str) -> None:
        """Raise ConfigError for a joint of the plant, whose load an analysis of one axis would take for its own."""
        if name in self.joints:
            raise ConfigError(
                f"has {name} as a joint of a plant, so its links and gravity would be taken for the actuator's own "
                "inertia and friction. Test the actuator alone, on a rig without `plant`."
            )

    def is_in_plant(self, name: str) -> bool:
        """Whether the plant moves the axis's shaft, which is then simulated, emulated or served."""
        if not self.modelled_joint(name):
            return False
        axis = self.axes[name]
        return not axis.link or axis.role == "served" or not self.links[axis.link].channel

    @property
    def is_real_robot(self) -> bool:
        """Whether the rig has a plant that is not simulated, so that only sensors can give its signals."""
        return bool(self.plant) and not any(map(self.is_in_plant, self.joints))

    @property
    def served_sensors(self) -> list[str]:
        return supplies.served_sensors(self.axes, self.sensors)

    @property
    def controller_links(self) -> list[str]:
        """The links that lead to an external controller."""
        names = [axis.controller_link for axis in self.axes.values()]
        return list(dict.fromkeys(filter(None, [*names, *(self.sensors[name].link for name in self.served_sensors)])))

    def is_served(self, member: str) -> bool:
        """Whether an axis or a sensor is emulated for an external controller."""
        return self.axes[member].role == "served" if member in self.axes else member in self.served_sensors

    def supplier_of(self, signal: str) -> supplies.Supplier | None:
        """Return the sensor's signal from which `plant.seen.NAME` comes, or `plant.NAME` on a real robot."""
        is_measured = self.is_real_robot or signal.startswith("plant.seen.")
        return self.suppliers.get(original_signal(signal)) if is_measured else None

    @property
    def instruments(self) -> dict[str, Instrument]:
        """The sensors that are polled outside the tick, and have no link."""
        return {name: sensor for name, sensor in self.sensors.items() if isinstance(sensor, Instrument)}

    @property
    def safety_actions(self) -> set[str]:
        """The actions that a stop may need."""
        brakes = [brake for axis in self.axes.values() if (brake := axis.stop.brake)]
        return {
            *filter(None, [self.keys.last_resort]),
            *(name for brake in brakes for name in (brake.engage, brake.release)),
        }

    def packed(self) -> dict[str, bytes]:
        """Return the rig's files for a run folder, without the arguments of commands that are not `public`."""
        document = self.document.copy()
        for name, action in self.keys.actions.items():
            if action.command and action.command != [action.program] and not action.public:
                actions = document.tree["actions"]
                actions[name] = actions[name] | {"command": [action.program, WITHHELD]}
        return document.packed("rig")

    def with_companions(self, members: Iterable[str]) -> list[str]:
        """Return the given axes and sensors, and those that they depend on.

        An axis needs its reference sensor. An emulated or simulated device needs the axis whose shaft it is on.
        """
        needed = set(members)
        for _ in range(3):  # the longest chain: sensor, its axis, the axis on that shaft, its reference sensor
            for name in list(needed):
                member = self.members[name]
                is_real = member.link in self.links and bool(self.links[member.link].channel)
                is_real |= isinstance(member, Instrument) and bool(member.port)
                if isinstance(member, Sensor):
                    needed |= set() if is_real else {self.shaft_of(name)}
                else:
                    needed |= {other for other in (member.truth, None if is_real else member.shaft) if other}
        return [name for name in self.members if name in needed]

    def emulates(self, member: str) -> bool:
        """Return whether an axis or sensor is a model inside twinrig, and not a device on a port."""
        if member in self.instruments:
            return not self.instruments[member].port
        link = self.links.get(self.members[member].link or "")
        return link is None or self.is_served(member) or not link.channel or link.emulated

    def unused_emulators(self, assignment: str) -> dict[str, str]:
        """Return the axes whose `emulator` the assignment sets, though they are "simulated" or "real" in this form."""
        axes = {name: self.axes[name] for name in self.emulators_set_by(assignment)}
        return {
            name: "real" if axis.link else "simulated"
            for name, axis in axes.items()
            if not axis.link or (self.links[axis.link].channel and axis.role != "served")
        }

    def emulators_set_by(self, assignment: str) -> list[str]:
        """Return the axes in whose `emulator` an assignment sets something."""
        if not (match := re.match(r"\s*axes[.\[]([\w-]+)\]?[.\[]emulator\b", assignment)):
            return []
        return [name for name in self.keys.groups.get(match[1], [match[1]]) if name in self.axes]

    def posterior_hash(self, axis: str) -> str | None:
        return self.posteriors[axis].sha256 if axis in self.posteriors else None

    def shaft_of(self, sensor: str) -> str:
        return rig_validation.shaft_of(sensor, self.sensors[sensor], self.axes)

    def coupled_to(self, axis: str) -> str | None:
        """Return the second motor on an axis's shaft, if there is one."""
        return next((name for name, other in self.axes.items() if other.shaft == axis), None)

    def members_on(self, link: str) -> list[str]:
        return [name for name, member in self.members.items() if member.link == link]

    def ends_of(self, link: str) -> FramingPair:
        """Return the framing of both ends of a link."""
        devices = [*self.members_on(link), *(name for name, axis in self.axes.items() if axis.controller_link == link)]
        return self.links[link].ends(self.members[devices[0]].framing())

    def is_full_duplex(self, link: str) -> bool:
        """Whether the link has a wire for each direction, unlike CAN and RS-485."""
        return (
            self.links[link].carries == "bytes"
            and bool(self.members_on(link))
            and not self.ends_of(link).is_half_duplex
        )

    def links_of(self, members: Iterable[str]) -> dict[str, Link]:
        """Return the links to these devices and to those they depend on, except links to an external controller."""
        names = {self.members[name].link for name in self.with_companions(members)}
        names -= set(self.controller_links)
        return {name: link for name, link in self.links.items() if name in names}

    def axes_on(self, link: str) -> dict[str, Driver]:
        return {name: axis for name, axis in self.axes.items() if axis.link == link}


def is_rig_override(assignment: str) -> bool:
    """Return whether a `--set` assignment starts with a key that only a rig has."""
    keys = "axes|sensors|links|plant|groups|timing|clock|last_resort|before_arming|labgrid"
    return bool(re.match(rf"\s*({keys})\s*[.\[=]", assignment))


def load_rig(
    given: str | os.PathLike[str] | None,
    form: str | None = None,
    overrides: Iterable[str] = (),
    test_values: Iterable[str] = (),
) -> Rig:
    """Load a rig by path or shipped name. Raises FileError.

    `overrides` come from the command line. `test_values` come from a test's code, and are applied after them.
    """
    document = Document.read(find_file("rig", given or DEFAULT_RIG))
    changes = apply_overrides(document, list(overrides))
    for assignment in test_values:
        document.override(assignment)
    rig = dataclasses.replace(rig_from(document, form), overrides=list(changes))
    for name, key in itertools.product(rig.axes, _KEYS_OF_TWINS_ALONE):
        if key in (document.at(("axes", name)).get("emulator") or {}):
            raise document.error(
                ("axes", name, "emulator", key), f"has no effect on an emulator. {_KEYS_OF_TWINS_ALONE[key]}"
            )
    if rig.form != "bench" or not document.overrides:
        return rig
    written = Document.read(document.path)
    with_twins = [
        name for name, axis in (written.tree.get("axes") or {}).items() if name in rig.axes and axis.get("twin")
    ]
    twins = {name: load_twin(written, name, rig.plant, rig.axes[name].travel_m_per_rad)[0] for name in with_twins}
    return dataclasses.replace(rig, written_twins=twins)


def load_stored_rig(path: Path, form: str | None = None, overrides: Iterable[str] = ()) -> Rig:
    """Load a run folder's rig, which an earlier release may have written. Never use it to open a port."""
    document = Document.read(path)
    for name, keys in (document.tree.get("axes") or {}).items():
        with document.locating("axes", name):
            load_plugin("drivers", keys.get("driver"), "driver").upgrade_stored(keys)
    changes = apply_overrides(document, list(overrides))
    return dataclasses.replace(rig_from(document, form), overrides=list(changes))


def rig_from(document: Document, form: str | None = None) -> Rig:
    """Validate a parsed rig file, and convert it to `form` if one is given. Raises FileError."""
    if form is not None and form not in get_args(Form):
        raise FileError(f"--as {form}: it must be sim, lockstep or emulated. A bench is run without --as.")
    if "axes" not in document.tree and ("checks" in document.tree or "policy" in document.tree):
        raise document.error((), "is a scenario, but a rig is needed here.")
    keys = document.validate(RigConfig)
    secrets = [variable for action in keys.actions.values() for variable in action.variables]
    for action in keys.actions.values():
        action.keep_secret(secrets)
    links = {name: _load_link(document, name) for name in keys.links}
    plant = load_plant(document)
    axes = {name: _load_axis(document, name, links, plant) for name in keys.axes}
    links |= {
        axis.link: links[axis.link].with_fd_timing(axis.fd_timing)
        for axis in axes.values()
        if axis.link and axis.fd_timing
    }
    sensors = {name: _load_sensor(document, name, links) for name in keys.sensors}
    with document.locating():
        plant = plant and bind_plant(plant, axes, links, is_simulated=form == "sim")
    joints = list(plant.model.joints) if plant else []
    axes |= {name: axes[name].model_copy(update={"origin": "drive"}) for name in joints}
    loaded = {
        name: load_twin(document, name, plant, axis.travel_m_per_rad)
        for name, axis in axes.items()
        if axis.twin is not None or name in joints
    }
    twins = {name: twin for name, (twin, _) in loaded.items()}
    posteriors = {name: posterior for name, (_, posterior) in loaded.items() if posterior}
    for name, axis in axes.items():
        has_deceleration = axis.limits.deceleration or getattr(twins.get(name), "inertia", None) or name in joints
        if math.isfinite(axis.limits.position[0]) and not has_deceleration:
            path = ("axes", name, "limits", "deceleration")
            raise document.error(path, "is missing. Position limits need it, or a twin's inertia.")
    with document.locating():
        check_groups(keys.groups, axes, [*_RESERVED_NAMES, *sensors, "plant", "step"])
        for name in {"plant"} & {*axes, *sensors} if plant else ():
            raise ConfigError(
                "has a name that signals already use. Rename it.", "axes" if name in axes else "sensors", name
            )
        rig_validation.check_buses(links, axes)
        rig_validation.check_sharing(links, axes, sensors)
        suppliers = supplies.find_suppliers(sensors, plant)
        if plant and not form:
            supplies.check_real_or_emulated(links, axes, sensors, plant)
        rig_validation.check_roles(links, axes, sensors, supplies.served_sensors(axes, sensors))
        rig_validation.check_shafts(links, axes, sensors, is_substituted=bool(form))
        rig_validation.check_instruments(links, sensors, keys.actions, keys.clock == "virtual" and not form)
        rig_validation.check_stops(axes)
        rig_validation.check_actions(keys.actions, keys.last_resort, axes)
        if keys.before_arming:
            rig_validation.check_known(keys.before_arming, keys.actions, "actions", "before_arming")
        for name, link in links.items():
            if keys.clock == "virtual" and link.channel and not form:
                raise ConfigError(
                    "names a port, which needs `clock: realtime`. Or delete it.", "links", name, "channel"
                )
    if form:
        sensors |= {
            name: sensor.model_copy(update={"port": None})
            for name, sensor in sensors.items()
            if isinstance(sensor, Instrument)
        }
    if plant and (plant.real or not all(axes[name].link for name in joints)):
        # The plant is in the tick, where no emulator behind a link could read it.
        sensors |= {name: one.model_copy(update={"link": None}) for name, one in sensors.items() if one.supplies}
    if form == "sim":
        axes, links = {name: _simulated(document, name, axis) for name, axis in axes.items()}, {}
    elif plant and plant.real:
        axes |= {
            name: _simulated(document, name, axes[name])
            for name in joints
            if name not in plant.real and axes[name].link
        }
        in_use = {axis.link for axis in axes.values()} | {sensor.link for sensor in sensors.values()}
        links = {name: link for name, link in links.items() if name in in_use}
    if form:
        links = {name: link.model_copy(update={"channel": None}) for name, link in links.items()}
    realtime = form == "emulated" if form else keys.clock == "realtime"
    return Rig(
        document, keys, links, axes, sensors, twins, realtime, bool(form), posteriors, plant=plant, suppliers=suppliers
    )


def _simulated(document: Document, name: str, axis: Driver) -> Driver:
    for problem in axis.known_problems():
        raise document.error(("axes", name, "limits"), f"do not suit the drive: {problem.found}. {problem.fix}")
    direct: Driver = load_plugin("drivers", DIRECT, "driver").in_place_of(axis)
    return direct.model_copy(update=_DRIVEN_ROLE)


def _load_link(document: Document, name: str) -> Link:
    with document.locating("links", name):
        interface = document.at(("links", name)).get("interface")
        is_unknown = isinstance(interface, str) and interface not in plugins("links")  # it may be python-can's
        kind: type[Link] = load_plugin("links", "bridged" if is_unknown else interface, "interface")
    return document.validate(kind, ("links", name))


def _travel_without_lead(keys: Mapping[str, Any], joint: Joint) -> float | None:
    """Check that an axis moves as its joint does. Return its travel per radian if the joint alone makes it linear."""
    has_lead = keys.get("lead") is not None
    if has_lead and not joint.is_linear:
        raise ConfigError(f"makes the axis linear, but its joint {joint.name} is rotary. Delete it.", "lead")
    if has_lead or not joint.is_linear:
        return None
    if keys["driver"] != DIRECT or keys.keys() & {"gear_ratio", "torque_constant"}:
        fix = "Add the travel for one turn of the output shaft, such as 10 mm."
        raise ConfigError(f"is missing, and a motor on the linear joint {joint.name} needs it. {fix}", "lead")
    return _USUAL_TRAVEL_M_PER_RAD


def _load_axis(document: Document, name: str, links: dict[str, Link], plant: RigPlant | None) -> Driver:
    with document.locating("axes", name):
        if name in _RESERVED_NAMES:
            raise ConfigError("has a name that signals already use. Rename the axis.")
        kind: type[Driver] = load_plugin("drivers", document.at(("axes", name)).get("driver"), "driver")
        joint = plant.model.joints.get(name) if plant else None
        with reading_axis(_travel_without_lead(document.at(("axes", name)), joint) if joint else None):
            axis = document.validate(kind, ("axes", name))
        if axis.driver == DIRECT:
            if axis.link:
                raise ConfigError("is given, but a direct axis has no link. Delete it.", "link")
        else:
            rig_validation.check_known(axis.link, links, "links", "link")
            axis.check_link(links[str(axis.link)])
            if axis.watchdog is None and not axis.watchdog_waiver and axis.is_controlled:
                raise ConfigError(
                    "is missing. Without one, a dead host leaves the motor running. Enable it in the drive and give "
                    "its timeout here, or give the reason for running without one as watchdog_waiver.",
                    "watchdog",
                )
        for index, parameter in enumerate(axis.snapshot):
            with document.locating("axes", name, "snapshot", index):
                axis.check_parameter(parameter, None)
        for parameter, value in axis.configure.items():
            with document.locating("axes", name, "configure", parameter):
                axis.check_parameter(parameter, value)
    return axis


def _load_sensor(document: Document, name: str, links: dict[str, Link]) -> Sensor:
    with document.locating("sensors", name):
        if name in _RESERVED_NAMES or name in document.tree["axes"]:
            raise ConfigError("has a name that signals already use. Rename the sensor.")
        kind: type[Sensor] = load_plugin("sensors", document.at(("sensors", name)).get("kind"), "kind")
        sensor = document.validate(kind, ("sensors", name))
        if not isinstance(sensor, Instrument):
            rig_validation.check_known(sensor.link, links, "links", "link")
            sensor.check_link(links[str(sensor.link)])
        sensor.check_limits()
    return sensor


class _PosteriorKey(Config):
    posterior: ExistingFile


def load_twin(
    document: Document, axis: str, plant: RigPlant | None = None, travel_m_per_rad: float | None = None
) -> tuple[Component, Posterior | None]:
    """Load an axis's twin, and the posterior that it names, if any. Raises FileError."""
    with reading_axis(travel_m_per_rad):
        return _load_twin(document, axis, plant)


def _load_twin(document: Document, axis: str, plant: RigPlant | None) -> tuple[Component, Posterior | None]:
    path, given = ("axes", axis, "twin"), document.at(("axes", axis)).get("twin") or {}
    posterior = _load_posterior(document, path, given) if POSTERIOR in given else None
    keys = twin_keys(given, posterior)
    if not plant or axis not in plant.model.joints or axis in plant.real:
        resolved = Document(document.path, {"axes": {axis: {"twin": keys}}}, document.places, blanks=document.blanks)
        return load_component(resolved, path, "twin", "rigid"), posterior
    if keys.pop("kind", "rigid") not in ("rigid", "joint"):
        raise document.error((*path, "kind"), "cannot be used on a joint of the plant. Put the model into the plant.")
    twin: Component = document.validate(load_plugin("twins", "joint", "kind"), path, keys)
    if not (own := plant.own_values(axis)):
        for key in keys.keys() & FRICTIONS:
            raise document.error((*path, key), NOT_REPLACEABLE)
        if not getattr(twin, "inertia", 0.0):
            fix = "Give the least inertia that the drive has to move, so that its loops can be simulated."
            raise document.error((*path, "inertia"), f"is missing. {fix}")
    return twin.model_copy(update={key: value for key, value in own.items() if key not in keys}), posterior


def _load_posterior(document: Document, path: KeyPath, given: dict[str, Any]) -> Posterior:
    file = document.validate(_PosteriorKey, path, {POSTERIOR: given[POSTERIOR]}).posterior
    try:
        posterior = read_posterior(file)
    except FileError as error:
        raise document.error((*path, POSTERIOR), f"cannot be used. {error}") from None
    with document.locating(*path):
        _check_posterior(posterior, given)
    if ".py" in (kind := posterior.twin_keys()["kind"]):
        given.setdefault("kind", kind)  # so that the model's file is copied into the run folder with the rig's others
    return posterior


def twin_keys(given: dict[str, Any], posterior: Posterior | None) -> dict[str, Any]:
    """Return a twin's keys, with the key `posterior` replaced by that posterior's best fit."""
    explicit = {key: value for key, value in given.items() if key != POSTERIOR}
    return (posterior.axis_keys() if posterior else {}) | explicit


def _check_posterior(posterior: Posterior, given: dict[str, Any]) -> None:
    model = posterior.document.model
    if model.motion == "rotary" and travel_being_read():
        fix = "Calibrate with `motion: linear` in the twin file."
        raise ConfigError(f"describes rotary motion, but this axis is linear. {fix}", POSTERIOR)
    if model.motion != "rotary" and not travel_being_read():
        raise ConfigError(
            f"describes {model.motion} motion, in m and N, but this axis is rotary. Calibrate at the shaft: "
            "delete `motion` from the twin file, and give its columns a `scale` to radians and N*m. Or give the "
            "axis its `lead`.",
            POSTERIOR,
        )
    if fitted := [name for name in given if name in posterior.fitted]:
        raise ConfigError(f"was fitted, so the posterior gives it. Delete {', '.join(fitted)} here.", fitted[0])
    if str(given.get("kind", model.kind)).rpartition(":")[2] != model.kind.rpartition(":")[2]:
        raise ConfigError(f"is {given['kind']}, but the posterior's model is {model.kind}. Delete it.", "kind")
