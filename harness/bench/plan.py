"""What a run folder is told beforehand: enough to judge the run from the folder alone, and who made it."""

import platform
import subprocess
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from twinrig.bench.assembly.outside import external_of
from twinrig.bench.assembly.run import Assembly
from twinrig.bench.buses import describe_buses
from twinrig.files.link import Link
from twinrig.loop.layout import TIMING_COLUMNS

_PACKAGES = ("twinrig", "numba", "numpy", "python-can", "pyserial", "pyarrow")


def plan_of(assembly: Assembly, labels: Mapping[str, str]) -> dict[str, Any]:
    scenario, rig, parts = assembly.scenario, assembly.rig, assembly.parts
    return {
        "scenario": scenario.name,
        "rig": rig.name,
        "form": rig.form,
        "realtime": rig.realtime,
        "seed": assembly.test.seed,
        "episode": scenario.keys.episode,
        "case": scenario.case,
        "load": _load_of(assembly),
        "labels": dict(labels),
        "requirements": scenario.keys.requirements,
        "period_s": assembly.period_s,
        "duration_s": scenario.keys.duration,
        "signals": TIMING_COLUMNS | assembly.program.signals,
        "axis_names": parts.axis_names,
        "link_names": list(parts.links),
        "buses": describe_buses(rig, parts),
        "axes": {
            name: {
                "driver": axis.driver,
                "mode": parts.modes[name].name.lower() if name in parts.modes else None,
                "is_twin": axis.link is None,
                **({"role": axis.role, "link": axis.link} if name in parts.left else {}),
                **({"listen_only": _can_listen(rig.links[str(axis.link)])} if axis.role == "observed" else {}),
                "max_ages_s": parts.max_ages_s[name],
                "torque_limit": axis.limits.torque,
                "extras": list(axis.blocks().extra_signals),
                "announces_reboot": axis.announces_reboot,
                "watchdog_waiver": axis.watchdog_waiver,
            }
            for name, axis in parts.axes.items()
        },
        **({"external": True} if external_of(scenario) else {}),
        "sensors": {name: {"max_age_s": sensor.max_age} for name, sensor in parts.sensors.items()},
        "timing": rig.keys.timing.model_dump(),
        "unheeded_faults": assembly.unheeded_faults(),
        "rig_overrides": rig.document.overrides,
        "faults": [
            {
                "name": f.label,
                "kind": f.kind,
                "family": f.family,
                "window_s": None if f.when or f.on_demand else (f.start, f.start + f.duration),
            }
            for f in scenario.faults
        ],
        "actions": [{"at_s": action.at, "do": action.do} for action in scenario.keys.actions],
        "expect": [
            {"axis": axis, "event": expected.event, "after_s": expected.after, "by_s": expected.by}
            for axis, expectations in assembly.test.expectations.items()
            for expected in expectations
        ],
        "checks": [check.planned() for check in scenario.keys.checks],
        "measurements": [measurement.planned() for measurement in scenario.keys.measurements],
        **parts.planned,
    }


def _can_listen(link: Link) -> bool:
    return link.listening() is not link


def _load_of(assembly: Assembly) -> str:
    """A world's load is felt only through a second motor. Without a world, a real shaft has its real load."""
    if any(assembly.rig.axes[name].shaft for name in assembly.parts.modes):
        return "dynamometer"
    return "physical" if assembly.rig.form == "bench" and assembly.scenario.keys.world is None else "virtual"


def identities_of(assembly: Assembly) -> dict[str, Any]:
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {name: version(name) for name in _PACKAGES},
        "git": git_state(assembly.scenario.document.path.resolve().parent),
        **{f"{part.key}_hash": part.design.code_hash for part in assembly.test.components},
        **{f"{part.key}_fingerprint": part.design.fingerprint for part in assembly.test.components},
        "twins": {
            name: {"fingerprint": twin.design().fingerprint, "posterior": assembly.rig.posterior_hash(name)}
            for name, twin in assembly.rig.twins.items()
            if name in assembly.parts.axes
        },
    }


def git_state(folder: Path) -> dict[str, Any] | None:
    """Of the repository that holds the folder, if one does."""
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": lines[0].split()[-1].decode(), "modified": any(not line.startswith(b"#") for line in lines)}
