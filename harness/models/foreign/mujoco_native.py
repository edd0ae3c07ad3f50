"""The loader of a compiled MuJoCo model, in the process that steps it. Each lane gets a model and data of its own."""

import ctypes
import pickle
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from twinrig.loop.natives import address_of_function


class Slot(IntEnum):
    """The numbers that the loader returns. All but the indices are addresses."""

    MODEL = 0
    DATA = 1
    STEP = 2
    FORWARD = 3
    RESET = 4
    SET_CONSTANTS = 5
    QPOS = 6
    QVEL = 7
    APPLIED_FORCE = 8
    SENSORS = 9
    WARNINGS = 10
    INDICES = 11  # `MujocoNative.indices`, followed by the address of each parameter


_FUNCTIONS = ("mj_step", "mj_forward", "mj_resetData", "mj_setConst")


@dataclass(frozen=True)
class MujocoNative:
    model: bytes  # a pickled MjModel, which twinrig itself has just compiled
    indices: tuple[int, ...]  # each joint's place in qpos, then in qvel, and then each sensor value's place
    parameters: tuple[tuple[str, int], ...]  # the array of the model, and the flat index, that each parameter sets
    step_s: float = 0.0
    _loaded: list[Any] = field(default_factory=list, compare=False)

    @property
    def count(self) -> int:
        return Slot.INDICES + len(self.indices) + len(self.parameters)

    def load(self) -> list[float]:
        import mujoco

        model = pickle.loads(self.model)
        model.opt.timestep = self.step_s
        data = mujoco.MjData(model)
        self._loaded.append((model, data))
        library = ctypes.CDLL(str(next(Path(mujoco.__file__).parent.glob("libmujoco.so*"))))
        arrays = (data.qpos, data.qvel, data.qfrc_applied, data.sensordata, data.warning.number)
        return [
            model._address,
            data._address,
            *(address_of_function(library[name]) for name in _FUNCTIONS),
            *(array.ctypes.data for array in arrays),
            *self.indices,
            *(getattr(model, name).ctypes.data + 8 * index for name, index in self.parameters),
        ]
