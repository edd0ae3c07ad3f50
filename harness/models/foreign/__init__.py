"""Policies and worlds that twinrig does not compile: plain Python, ONNX, C and FMUs."""

import os


def include_folder() -> str:
    """Return the folder that contains `twinrig_policy.h`."""
    return os.path.dirname(__file__)
