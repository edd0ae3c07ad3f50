"""Opens the links of a run, with an emulator behind each link that names no port."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from twinrig.graph.emulation.wiring import emulator_row
from twinrig.graph.pipeline import GraphIndex
from twinrig.graph.plant.remote import PlantMailbox
from twinrig.loop.instance import Instance
from twinrig.loop.io.stream import Port
from twinrig.loop.natives import SharedMemory
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import ERROR_OVERRIDE
from twinrig.sdk.link import EmulatorPort, Finding, Link, OpenPort
from twinrig.util.errors import Blocked


def attach(instance: Instance, parts: GraphIndex, ports: dict[str, OpenPort]) -> None:
    """Give the instance its ports' descriptors. A link that has no port here counts as lost."""
    for name, link in parts.links.items():
        if link.port:
            instance.view(link.port, Port).descriptor = ports[name].descriptor if name in ports else -1


def emulated_links(rig: Rig, parts: GraphIndex) -> list[str]:
    """Return the links whose emulators need a process of their own."""
    return [name for name, link in rig.links_of(parts.members).items() if rig.realtime and not link.channel]


def plant_mailbox(parts: GraphIndex, descriptor: int = -1) -> PlantMailbox | None:
    """Return where the emulators' process must write the plant's signals, in the instance with that descriptor."""
    if not (memory := parts.plant_mailbox):
        return None
    return PlantMailbox(SharedMemory(descriptor, memory.offset + memory.stride), memory.offset)


def controller_links(rig: Rig, parts: GraphIndex) -> dict[str, Link]:
    """Return the links on which this run acts as the drive, toward an external controller."""
    names = [rig.axes[axis].controller_link for axis in parts.external_axes]
    names += [sensor.link for name, sensor in parts.sensors.items() if rig.is_served(name)]
    return {name: rig.links[name] for name in names if name}


def _is_stale(alias: Path) -> bool:
    """Whether a killed run left the alias behind. Its pty is then gone, or is newer than the alias."""
    if not (alias.is_symlink() and os.readlink(alias).startswith("/dev/pts/")):
        return False
    return not alias.exists() or alias.stat().st_ctime_ns > alias.lstat().st_mtime_ns


@contextmanager
def _aliased(alias: Path, channel: str) -> Iterator[None]:
    try:
        if _is_stale(alias) or (alias.is_symlink() and os.readlink(alias) == channel):
            alias.unlink()
        alias.symlink_to(channel)
    except OSError as error:
        why = "another run, or a file, has that name" if isinstance(error, FileExistsError) else error.strerror
        raise Blocked(f"the alias {alias} cannot be created: {why}. Give the link another.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            if os.readlink(alias) == channel:
                alias.unlink()


def examine_adapter(rig: Rig, link: str, axes: Iterable[str]) -> list[Finding]:
    """Check that the link's adapter can take the frames that these axes write in one tick."""
    controlled = [axis for name, axis in rig.axes_on(link).items() if name in axes and axis.is_controlled]
    refuse_if_shared(rig.links[link])
    return list(rig.links[link].examine_adapter(sum(axis.largest_burst for axis in controlled))) if controlled else []


def refuse_if_shared(link: Link) -> None:
    if link.channel and (others := link.other_users()):
        raise Blocked(f"{link.port_name} is open in {', '.join(others)}. Close that program first.")


class Ports:
    """The open ports of a run. The emulators' process is created here, and `start_emulators` starts its tick."""

    def __init__(
        self, rig: Rig, parts: GraphIndex, instance: Instance, cleanup: ExitStack, may_transmit: bool = True
    ) -> None:
        self._rig, self._instance = rig, instance
        self.open_ports: dict[str, OpenPort] = {}
        self.emulator: EmulatorProcess | None = None
        self.emulator_ports: dict[str, EmulatorPort] = {}
        self._relayed: dict[str, float] = {}
        if emulated := emulated_links(rig, parts):
            mailbox = plant_mailbox(parts, instance.descriptor)
            self.emulator = EmulatorProcess(rig, emulated, instance.header.period_ns, mailbox)
            cleanup.callback(self.emulator.close)
            self.emulator_ports |= self.emulator.ports
        for name, memory in parts.emulator_ports.items():
            self.emulator_ports[name] = self._link(name).serve_in_process()
            cleanup.callback(self.emulator_ports[name].close)
            instance.view(memory, Port).descriptor = self.emulator_ports[name].descriptor
        cleanup.callback(self._close_ports)
        self.unopened: dict[str, str] = {}  # the links that the run can do without, and why each is not open
        needed = rig.links_of(parts.needed_members)
        for name, link in rig.links_of(parts.members).items():
            try:
                if name not in needed and link.channel and not may_transmit:
                    raise Blocked("its port is opened only with --arm.")
                refuse_if_shared(link)
                self.open(name)
            except Blocked as refusal:
                if name in needed:
                    raise
                self.unopened[name] = str(refusal)
        self.offered: dict[str, str] = {}  # the channels of the ports created for an external controller
        self.far_ends: dict[str, Callable[[], OpenPort]] = {}  # opens that controller's end, if it is in this process
        for name in controller_links(rig, parts):
            self._open_to_controller(name, cleanup)
        attach(instance, parts, self.open_ports)

    def _open_to_controller(self, name: str, cleanup: ExitStack) -> None:
        link = self._rig.links[name]
        if link.channel:
            refuse_if_shared(link)
            self.open(name)
            return
        port = link.serve() if self._rig.realtime else link.serve_in_process()
        self.open_ports[name] = OpenPort(port.descriptor, "emulated", port.close)
        if self._rig.realtime and not port.channel:
            raise Blocked(f"no controller could reach {name}. Give it a channel, such as a virtual CAN interface.")
        self.far_ends |= {name: port.host_end} if port.host_end else {}
        if port.channel:
            self.offered[name] = port.channel
            if link.alias:
                self.offered[name] = os.path.abspath(self._rig.document.path.parent / os.path.expanduser(link.alias))
                cleanup.enter_context(_aliased(Path(self.offered[name]), port.channel))

    def open(self, name: str) -> None:
        """Open a link's port, closing it first if it was open. Raises Blocked."""
        if port := self.open_ports.pop(name, None):
            port.close()
        link, served = self._link(name), self.emulator_ports.get(name)
        if served and served.host_end:
            self.open_ports[name] = served.host_end()
        else:
            self.open_ports[name] = (link.model_copy(update={"channel": served.channel}) if served else link).open()

    def _link(self, name: str) -> Link:
        is_observed = any(axis.role == "observed" for axis in self._rig.axes_on(name).values())
        return self._rig.links[name].listening() if is_observed else self._rig.links[name]

    def start_emulators(self) -> None:
        if self.emulator:
            self.emulator.process.launch()

    def set_override(self, axis: str, override: str, value: float) -> None:
        """Set an override in the axis's emulator or simulation, if it has one."""
        for instance in (self._instance, self.emulator.instance if self.emulator else None):
            if instance and emulator_row(axis, override) in instance.compiled.rows:
                instance[emulator_row(axis, override)] = value

    def relay_error(self, axis: str) -> None:
        """Pass a `drive_error` fault from the tick to the emulators' process. Only then does it count as applied."""
        row = emulator_row(axis, ERROR_OVERRIDE)
        if self.emulator and (value := self._instance[row]) != self._relayed.get(axis, 0.0):
            self.emulator.instance[row] = self._relayed[axis] = value
            self._instance.request_value(emulator_row(axis, "error_age"), 0.0 if value else math.inf)

    def _close_ports(self) -> None:
        while self.open_ports:
            self.open_ports.popitem()[1].close()
