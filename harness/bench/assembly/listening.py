"""Wires an axis's decoders alone, to read frames that were recorded."""

import dataclasses

from twinrig.bench.assembly.axes import AxisWiring
from twinrig.files.rig import Rig
from twinrig.loop.axis import Mode
from twinrig.loop.machine import Memory
from twinrig.loop.program import Program


def wire_decoders(program: Program, rig: Rig, name: str, commands: Memory, feedback: Memory) -> AxisWiring:
    """The signals are the drive's own word, with every field of a command, since no sensor is in the frames."""
    own_word = rig.axes[name].model_copy(update={"truth": None})
    wiring = AxisWiring(program, dataclasses.replace(rig, axes={**rig.axes, name: own_word}), name)
    wiring.note_sent(commands, Mode.IMPEDANCE)
    wiring.decode(feedback)
    return wiring
