"""Runs a rig's emulators in real time, in a process of their own."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Self

from twinrig.config.document import Document
from twinrig.graph.axis.instruments import is_emulated_in_tick, make_mailbox, wire_emulated_instrument
from twinrig.graph.emulation.device import BRAKE_FOLLOWS_DRIVE
from twinrig.graph.emulation.wiring import emulator_row, measured_rows, plant_behind, wire_emulated_link
from twinrig.graph.plant.remote import PlantMailbox, wire_sender
from twinrig.loop.instance import Instance, Memory
from twinrig.loop.io.stream import Port
from twinrig.loop.program import Program
from twinrig.runner.executors.engine_process import EngineProcess
from twinrig.schema.rig import Rig

_LONGEST_PERIOD_NS, _SHORTEST_PERIOD_NS = 500_000, 50_000


def wire_emulation(
    rig: Rig, links: Collection[str], host_period_ns: int, mailbox: PlantMailbox | None = None
) -> tuple[Program, dict[str, Memory]]:
    """Wire the emulators at a rate that lets them reply within one of the host's ticks."""
    program = Program(max(min(_LONGEST_PERIOD_NS, host_period_ns // 3), _SHORTEST_PERIOD_NS))
    plant = plant_behind(program, rig, links)
    ports = {name: wire_emulated_link(program, rig, name, program.period_ns // 2, plant) for name in links}
    plant.close(partial(wire_sender, program, plant, mailbox))
    return program, ports


def _wire_instruments(program: Program, rig: Rig, links: Collection[str]) -> dict[str, Memory]:
    """Emulate the instruments that measure the axes on these links, and return their mailboxes."""
    mailboxes = {}
    for name in rig.instruments:
        if rig.emulates(name) and not is_emulated_in_tick(rig, name) and rig.axes[rig.shaft_of(name)].link in links:
            mailboxes[name] = make_mailbox(program, rig, name)
            wire_emulated_instrument(program, rig, name, measured_rows(program, rig, name), mailboxes[name])
    return mailboxes


class EmulatorProcess:
    """`emulator["wheel", "motor.true_velocity"]` reads the emulator's state, and assigning sets an override."""

    def __init__(
        self, rig: Rig, links: Collection[str], host_period_ns: int = 1_000_000, mailbox: PlantMailbox | None = None
    ) -> None:
        program, self._memories = wire_emulation(rig, links, host_period_ns, mailbox)
        self._rig, self.instruments = rig, _wire_instruments(program, rig, self._memories)
        self.instance: Instance = program.build(realtime=1, served_period_ns=host_period_ns)
        with ExitStack() as stack:
            self.ports = {}
            for name, memory in self._memories.items():
                self.ports[name] = rig.links[name].serve()
                stack.callback(self.ports[name].close)
                self.instance.view(memory, Port).descriptor = self.ports[name].descriptor
            inherited = [port.descriptor for port in self.ports.values()]
            inherited += [mailbox.memory.descriptor] if mailbox else []
            self.process = EngineProcess(self.instance, inherited, "emulator")
            stack.callback(self.process.end)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        try:
            self.process.launch()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def __getitem__(self, place: tuple[str, str]) -> float:
        return self.instance[emulator_row(*place)]

    def __setitem__(self, place: tuple[str, str], value: float) -> None:
        self.instance[emulator_row(*place)] = value

    def let_brakes_follow_drives(self) -> None:
        """Open each brake whenever its drive is enabled, for a host whose actions cannot reach the emulator."""
        for name, axis in self._rig.axes.items():
            if axis.stop.brake and axis.link in self.ports:
                self[name, "braked"] = BRAKE_FOLLOWS_DRIVE

    def rig_document(self) -> Document:
        """Return the rig, with the channels that lead to these emulators. Its instruments are not served."""
        document = self._rig.document.copy()
        document.tree["clock"] = "realtime"
        for name, port in self.ports.items():
            document.tree["links"][name] |= {"channel": port.channel, "emulated": "true"}
        if self._rig.instruments:
            sensors = document.tree["sensors"]
            document.tree["sensors"] = {name: sensors[name] for name in sensors if name not in self._rig.instruments}
        return document
