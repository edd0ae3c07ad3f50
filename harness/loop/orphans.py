"""Keeps a process from outliving its parent."""

import ctypes

_SET_PARENT_DEATH_SIGNAL = 1
_prctl = ctypes.CDLL(None).prctl  # looked up now, since that is not safe between a fork and an exec


def signal_when_parent_dies(number: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, int(number), 0, 0, 0)
