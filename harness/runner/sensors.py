"""The start and the end of a run's sensors: their first samples, their limits, and what the record says of them."""

import dataclasses
import math
from contextlib import ExitStack

from twinrig.graph.axis.rows import SensorRows
from twinrig.graph.axis.sensor_limits import LimitedSignal
from twinrig.graph.build import RunGraph
from twinrig.loop.instance import Instance
from twinrig.loop.layout import Trip
from twinrig.loop.procedure import DeviceError, Procedure, Until
from twinrig.record.events import DeviceIdentified
from twinrig.record.writer import RunWriter
from twinrig.runner.arming import await_sensor
from twinrig.runner.executors.ports import Ports
from twinrig.runner.instruments import EmulatedReader, Poller
from twinrig.runner.messages import describe_sensor_violation
from twinrig.runner.options import Options
from twinrig.runner.procedure_scheduler import ProcedureScheduler
from twinrig.runner.rig_lock import RigLock
from twinrig.sdk.scpi import load_visa
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

_START_S = 3.0  # a board may restart when its port is opened


class RunSensors:
    """A run's sensors. One that the scenario does not read, and that has no limit, may be absent."""

    def __init__(self, graph: RunGraph, options: Options, writer: RunWriter) -> None:
        self._graph, self._rig, self._parts = graph, graph.rig, graph.parts
        self._options, self._writer = options, writer
        self._pollers: dict[str, Poller] = {}
        self._polled: list[str] = []
        self._absent: dict[str, str] = {}  # with the reason
        self._identified: set[str] = set()

    def lock(self, cleanup: ExitStack) -> None:
        """Reserve the real instruments, since two programs would take each other's replies. Raises Blocked."""
        locked: set[str] = set()
        for name, sensor in self._rig.instruments.items():
            if name not in self._parts.instruments or not sensor.port:
                continue
            is_optional = name in self._parts.optional_sensors
            try:
                if sensor.changes_settings and not self._options.arm:
                    message = f"not armed: this run would send the `setup` of {name}. Give --arm."
                    raise Blocked(message, ReasonCode.NOT_ARMED)
                if sensor.port_name and sensor.port_name not in locked:
                    lock = RigLock(self._rig, (), [sensor.port_name])
                    cleanup.callback(lock.release)
                    lock.acquire(self._graph.scenario.name, 0.0 if is_optional else self._options.wait_s)
                    locked.add(sensor.port_name)
                self._polled.append(name)
            except Blocked as refusal:
                if not is_optional:
                    raise
                self._absent[name] = str(refusal)

    def start(self, instance: Instance, ports: Ports, cleanup: ExitStack) -> None:
        """Start the threads that poll, which wait for the first tick."""
        rig, self._ports = self._rig, ports
        has_scpi_actions = self._options.runs_real_actions(rig) and any(one.scpi for one in rig.keys.actions.values())
        if has_scpi_actions or self._polled:
            load_visa()
        readers = {name: rig.instruments[name].reader() for name in self._polled}
        if emulator := ports.emulator:
            for name in emulator.instruments.keys() & self._parts.instruments.keys():
                readers[name] = EmulatedReader(emulator.instance, emulator.instruments[name])
        for name, reader in readers.items():
            self._pollers[name] = Poller(rig.instruments[name], reader, instance, self._parts.instruments[name])
            cleanup.callback(self._pollers[name].end)
        for name, sensor in self._parts.sensors.items():
            if sensor.link in ports.unopened:
                self._absent[name] = ports.unopened[sensor.link]

    @property
    def awaited(self) -> list[str]:
        """The sensors to wait for before arming. A model in the tick has its first sample in time."""
        return [
            name
            for name, sensor in self._parts.sensors.items()
            if name in self._pollers
            or (name not in self._parts.optional_sensors and (sensor.limits or sensor.link in self._rig.links))
        ]

    def await_first_sample(self, scheduler: ProcedureScheduler, name: str) -> Procedure[None]:
        """Raise DeviceError if a sensor that the run needs gives no sample."""
        sensor, poller, age = self._parts.sensors[name], self._pollers.get(name), SensorRows(name).age
        is_optional = name in self._parts.optional_sensors
        if poller:
            yield Until(
                lambda: scheduler[age] <= sensor.max_age or (is_optional and poller.failures > 0),
                _START_S + sensor.max_age + self._rig.instruments[name].timeout,
            )
            if scheduler[age] > sensor.max_age and not is_optional:
                raise DeviceError(poller.problem or "no sample was received. Check its `port`, or raise its max_age.")
        else:
            yield from await_sensor(scheduler, name)

    def new_identities(self) -> list[DeviceIdentified]:
        """Return the sensors that have been found since the last call. An absent one has no part in the source."""
        found = []
        for name in self._parts.sensors:
            poller = self._pollers.get(name)
            if name in self._identified or name in self._absent or self._rig.is_served(name):
                continue
            if poller and name in self._polled:
                if identity := poller.reader.identity:
                    found.append(
                        DeviceIdentified(axis=name, source=poller.reader.source, **dataclasses.asdict(identity))
                    )
            elif name in self._parts.instruments:
                is_simulated = not self._rig.axes[self._rig.shaft_of(name)].link
                found.append(DeviceIdentified(axis=name, source="simulated" if is_simulated else "emulated"))
            else:
                port = self._ports.open_ports.get(self._parts.link_of(name).name)
                found.append(DeviceIdentified(axis=name, source=port.source if port else "simulated"))
        self._identified |= {device.axis for device in found}
        return found

    def enforce_limits(self, scheduler: ProcedureScheduler) -> None:
        """Raise Blocked if a limit is violated now. From here on, a violation stops the rig."""
        for signal in self._parts.limited_signals:
            if trip := Trip(int(scheduler[signal.violation])):
                sensor, value = self._parts.sensors[signal.sensor], scheduler[signal.violating_value]
                raise Blocked(f"{signal.sensor}: {describe_sensor_violation(sensor, signal.field, trip, value)}.")
        for name in dict.fromkeys(signal.sensor for signal in self._parts.limited_signals):
            scheduler.instance.request_value(SensorRows(name).watched, 1)
        for name, sensor in self._parts.sensors.items():
            for field in sensor.limits:
                if LimitedSignal(name, field) not in self._parts.limited_signals:
                    self._writer.add_note(f"the limit on {name}.{field} was NOT applied: nothing models that signal")

    def record_problems(self, instance: Instance) -> None:
        """Note each sensor that was absent or failed, and identify any that first replied during the run."""
        for device in self.new_identities() if instance.time_s is not None else ():
            self._writer.add_event(device)
        for name in self._parts.sensors:
            poller = self._pollers.get(name)
            if name in self._absent:
                self._writer.add_note(f"the sensor {name} was not recorded: {self._absent[name]}")
            elif poller and poller.failures:
                polls = f"{poller.failures} of {poller.failures + poller.samples} polls"
                self._writer.add_note(f"{polls} of the sensor {name} failed. The last: {poller.problem}")
            elif instance.time_s and math.isinf(instance[SensorRows(name).age]):
                self._writer.add_note(f"the sensor {name} was not recorded: it gave no sample")
            elif name not in self._parts.instruments and instance[self._parts.link_of(name).lost_row]:
                self._writer.add_note(f"the port of the sensor {name} was lost during the run")
