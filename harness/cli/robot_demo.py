"""Runs `demo robot`: the shipped biped walks through emulated drives, and a sweep finds the delay at which it falls."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from twinrig.analysis.run import Run
from twinrig.cli.output import show_text
from twinrig.cli.run import run_all
from twinrig.cli.sweep import report_search, search_levels
from twinrig.config.registry import find_file
from twinrig.record.verdict import Verdict
from twinrig.report.run_page import write_report
from twinrig.runner.options import Options
from twinrig.tools.sweep.scale import Scale
from twinrig.tools.sweep.setup import prepare_sweep
from twinrig.util.errors import FileError

SCENARIO, RIG = "biped-walk", "biped"
_DELAY, _LOW, _HIGH, _TOLERANCE = "faults.delay.delay", "0ms", "40ms", "2ms"
_INTRODUCTION = """\
A biped without ankles must keep stepping to stay up. MuJoCo simulates its body. Its controller reads the joints
and an IMU, and commands six emulated drives in their own CAN protocol. No hardware is used."""


def run_robot_demo(out: Path) -> tuple[int, dict[str, Any]]:
    """Run the demo, with its runs and reports in `out`. Return the exit code and a summary. Raises FileError."""
    if find_spec("mujoco") is None:
        raise FileError("The robot demo needs MuJoCo, which is not installed. Run: pip install 'twinrig[mujoco]'.")
    options = Options(RIG, "lockstep", runs=out / "runs")
    flags = f"--rig {RIG} --as lockstep --runs {shlex.quote(str(options.runs))}"
    show_text(_INTRODUCTION)

    show_text(f"\n== 1. Walk, with a short delay on every command\n$ twinrig run {SCENARIO} {flags}")
    (walk,) = run_all([SCENARIO], options)
    report = write_report([walk], out.absolute() / "report.html")
    summary: dict[str, Any] = {"walk": walk.result, "distance_m": None, "report": str(report), "sweep": None}
    if walk.verdict != Verdict.PASS:
        show_text(f"The demo stopped, because the walk did not pass.\nReport: {report}")
        return walk.verdict.exit_code, summary
    summary["distance_m"] = distance_m = _distance_m(walk)

    show_text("\n== 2. Find the delay at which it falls")
    show_text(f"$ twinrig sweep {SCENARIO} {_DELAY} {_LOW} {_HIGH} --tolerance {_TOLERANCE} {flags}")
    search = search_levels(prepare_sweep(SCENARIO, _DELAY, Scale.parse(_LOW, _HIGH, _TOLERANCE), options, None))
    code, found, text = report_search(search, out.absolute() / "sweep.html")
    summary["sweep"] = found
    show_text(text)
    if code or search.passes_at is None or search.fails_at is None:
        show_text("\nThe sweep did not find the delay at which the robot falls.")
        return code or Verdict.FAIL.exit_code, summary

    passes_at, fails_at = (search.sweep.scale.text(level) for level in (search.passes_at, search.fails_at))
    show_text(
        f"\nThe robot walked {distance_m:.2f} m. It stays up with {passes_at} of delay, and falls with {fails_at}."
    )
    rig, scenario = find_file("rig", RIG), find_file("scenario", SCENARIO)
    paths = {
        "The walk": report,
        "The sweep": found["report"],
        "Model": rig.with_name("biped.xml"),
        "Rig": rig,
        "Controller": scenario.with_name("biped_gait.py"),
        "Scenario": scenario,
    }
    show_text("\n".join(f"  {name:10}  {path}" for name, path in paths.items()))
    show_text("Open the two reports in a browser. To test a robot of your own, start from copies of the four files.")
    return 0, summary


def _distance_m(walk: Run) -> float:
    forward_m = walk["plant.position[0]"]
    return float(forward_m[-1] - forward_m[0])
