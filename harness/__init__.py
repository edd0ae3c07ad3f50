"""twinrig: a hardware-in-the-loop test harness with a digital twin.

The names in `__all__` are the public interface. Each is imported when first used, so that loading the pytest plugin
costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twinrig.analysis.run import Run, open_run
    from twinrig.api import Bench, LiveRun, RunNotPassed, run
    from twinrig.record.verdict import Verdict
    from twinrig.sdk.component import plant, policy, twin, world
    from twinrig.util.errors import Blocked, FileError

__all__ = [
    "Bench",
    "Blocked",
    "FileError",
    "LiveRun",
    "Run",
    "RunNotPassed",
    "Verdict",
    "open_run",
    "plant",
    "policy",
    "run",
    "twin",
    "world",
]
_HOMES = {
    "api": ("Bench", "LiveRun", "RunNotPassed", "run"),
    "analysis.run": ("Run", "open_run"),
    "record.verdict": ("Verdict",),
    "sdk.component": ("plant", "policy", "twin", "world"),
    "util.errors": ("Blocked", "FileError"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("twinrig")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"twinrig.{module}"), name)
    raise AttributeError(f"module 'twinrig' has no attribute {name!r}")
