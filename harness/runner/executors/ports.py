"""Opens the links that a machine uses, with an emulator behind each that names no port."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from twinrig.graph.emulation.wiring import emulator_row
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.instance import Instance
from twinrig.loop.io.stream import Port
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import ERROR_OVERRIDE
from twinrig.sdk.link import EmulatorPort, Finding, Link, OpenPort
from twinrig.util.errors import Blocked


def attach(instance: Instance, parts: GraphIndex, ports: dict[str, OpenPort]) -> None:
    """A link with no port among these counts as lost."""
    for name, link in parts.links.items():
        if link.port:
            instance.view(link.port, Port).descriptor = ports[name].descriptor if name in ports else -1


def emulated_links(rig: Rig, parts: GraphIndex) -> list[str]:
    """Those whose emulators need a process."""
    return [name for name, link in rig.links_of(parts.members).items() if rig.realtime and not link.channel]


def facing_links(rig: Rig, parts: GraphIndex) -> dict[str, Link]:
    """Those on which this run is the drive."""
    return {name: rig.links[name] for axis in parts.external_axes if (name := rig.axes[axis].controller_link)}


def _is_abandoned(alias: Path) -> bool:
    """Whether a run that was killed left it. Its pty is then gone, or the number has been given to a newer one."""
    if not (alias.is_symlink() and os.readlink(alias).startswith("/dev/pts/")):
        return False
    return not alias.exists() or alias.stat().st_ctime_ns > alias.lstat().st_mtime_ns


@contextmanager
def _aliased(alias: Path, channel: str) -> Iterator[None]:
    try:
        if _is_abandoned(alias) or (alias.is_symlink() and os.readlink(alias) == channel):
            alias.unlink()
        alias.symlink_to(channel)
    except OSError as error:
        why = "another run, or a file, has that name" if isinstance(error, FileExistsError) else error.strerror
        raise Blocked(f"the alias {alias} cannot be made: {why}. Give the link another.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            if os.readlink(alias) == channel:
                alias.unlink()


def examine_adapter(rig: Rig, link: str, axes: Iterable[str]) -> list[Finding]:
    """For the frames that those of the axes on the link write in one tick."""
    ours = [axis for name, axis in rig.axes_on(link).items() if name in axes and axis.is_controlled]
    refuse_if_shared(rig.links[link])
    return list(rig.links[link].examine_adapter(sum(axis.largest_burst for axis in ours))) if ours else []


def refuse_if_shared(link: Link) -> None:
    if link.channel and (others := link.other_users()):
        raise Blocked(f"{link.port_name} is open in {', '.join(others)}. Close that program first.")


class Ports:
    """A process for the emulators is started here, and made to tick by `start_emulators`."""

    def __init__(self, rig: Rig, parts: GraphIndex, instance: Instance, cleanup: ExitStack) -> None:
        self._rig, self._instance, self._cleanup = rig, instance, cleanup
        self.ports: dict[str, OpenPort] = {}
        self.emulation: EmulatorProcess | None = None
        self._served: dict[str, EmulatorPort] = {}
        self._relayed: dict[str, float] = {}
        if emulated := emulated_links(rig, parts):
            self.emulation = EmulatorProcess(rig, emulated, instance.header.period_ns)
            cleanup.callback(self.emulation.close)
            self._served |= self.emulation.ports
        for name, memory in parts.emulator_ports.items():
            self._served[name] = self._as_used(name).serve_in_process()
            cleanup.callback(self._served[name].close)
            instance.view(memory, Port).descriptor = self._served[name].descriptor
        cleanup.callback(self._close_ports)
        for name, link in rig.links_of(parts.members).items():
            refuse_if_shared(link)
            self.open(name)
        self.offered: dict[str, str] = {}  # the channels of ports made for a controller outside
        self.far_ends: dict[str, Callable[[], OpenPort]] = {}  # for one in this process
        for name in facing_links(rig, parts):
            self._face(name)
        attach(instance, parts, self.ports)

    def _face(self, name: str) -> None:
        link = self._rig.links[name]
        if link.channel:
            refuse_if_shared(link)
            self.open(name)
            return
        made = link.serve() if self._rig.realtime else link.serve_in_process()
        self.ports[name] = OpenPort(made.descriptor, "emulated", made.close)
        if self._rig.realtime and not made.channel:
            raise Blocked(f"no controller could reach {name}. Give it a channel, such as a virtual CAN interface.")
        self.far_ends |= {name: made.host_end} if made.host_end else {}
        if made.channel:
            self.offered[name] = made.channel
            if link.alias:
                self.offered[name] = os.path.abspath(self._rig.document.path.parent / os.path.expanduser(link.alias))
                self._cleanup.enter_context(_aliased(Path(self.offered[name]), made.channel))

    def open(self, name: str) -> None:
        """Afresh, if it was open. Raises Blocked."""
        if port := self.ports.pop(name, None):
            port.close()
        link, served = self._as_used(name), self._served.get(name)
        if served and served.host_end:
            self.ports[name] = served.host_end()
        else:
            self.ports[name] = (link.model_copy(update={"channel": served.channel}) if served else link).open()

    def _as_used(self, name: str) -> Link:
        is_observed = any(axis.role == "observed" for axis in self._rig.axes_on(name).values())
        return self._rig.links[name].listening() if is_observed else self._rig.links[name]

    def start_emulators(self) -> None:
        if self.emulation:
            self.emulation.worker.launch()

    def set_override(self, axis: str, knob: str, value: float) -> None:
        """Does nothing to an axis that is not emulated or simulated here."""
        for instance in (self._instance, self.emulation.instance if self.emulation else None):
            if instance and emulator_row(axis, knob) in instance.compiled.rows:
                instance[emulator_row(axis, knob)] = value

    def relay_error(self, axis: str) -> None:
        """From a fault in the tick to the emulators' process. It counts as applied only once it is there."""
        row = emulator_row(axis, ERROR_OVERRIDE)
        if self.emulation and (value := self._instance[row]) != self._relayed.get(axis, 0.0):
            self.emulation.instance[row] = self._relayed[axis] = value
            self._instance.request_value(emulator_row(axis, "error_age"), 0.0 if value else math.inf)

    def _close_ports(self) -> None:
        while self.ports:
            self.ports.popitem()[1].close()
