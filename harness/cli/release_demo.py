"""Runs `demo release`: the commands that take the crossing example from calibration to a signed rehearsal."""

import contextlib
import filecmp
import inspect
import itertools
import json
import re
import shlex
import tempfile
import zipfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import typer

from twinrig.cli import app
from twinrig.cli.output import environment_variable, show_text
from twinrig.config.registry import find_file
from twinrig.record.analyses.map import MapDocument
from twinrig.release import GATE_FILE
from twinrig.release.gate.document import GateDocument
from twinrig.rigs import DEMO_RIG
from twinrig.util.documents import plain, write_file
from twinrig.util.errors import FileError

_OUTPUTS = {"report": "report.html", "bundle": "bundle.zip", "key": "key.pub"}
_PRIVATE_KEY = "key.private"
_BENCH = "--as lockstep --label asset=demo-robot-1"
_CALIBRATED_RIG = "calibrated.rig.yaml"
_POSTERIOR = "$PWD/runs/posterior.json"  # absolute, since a path in --set is relative to the file that it changes
_SAMPLED = ", ".join(f"{name}: axes.wheel.twin.{name}" for name in ("inertia", "viscous_friction", "coulomb_friction"))
# `as` keeps the study's fast twin model. The effort is less than the study's, but enough for the manifest's thresholds.
_STUDY = (
    "crossing --out runs/map --set 'policies={}' --set candidates=4 --set 'requirements=[CRS-1]' "
    "--set 'effort={draws: 2048, rare: 4096, most: 80000, coverage: 3800, repeats: 2, grid: 17}' "
    f'--set "posterior.file={_POSTERIOR}" --set "posterior.as={{{_SAMPLED}}}"'
)
_REQUIREMENTS = """\
id,text
CRS-1,Keeps 0.25 m from people and forklifts in the hardest cases of its map
CRS-2,"Waits for a person and crosses, empty and with a full load, within its grant"
CRS-3,"Retries a stop that is lost, and gives up its authority"
"""
# Evidence counts only in the world that was mapped, which is that of crossing-encounter.
_AS_MAPPED = """\
rate: 100 Hz
world:
  {speed_spread: 0 %, arrival_distance: 1.6 m, gives_way: false,
   arrival: null, arrival_spread: null, false_alarm_probability: null}
"""
_WHOLE_CROSSING = """\
duration: 15 s
checks:
  - {name: clear, always: world.clearance >= 0.25 m}
  - {name: gets-across, finally: world.position >= 4.9 m}
"""
_SHADOW = f"extends: crossing-shadow\nname: shadow\n{_AS_MAPPED}{_WHOLE_CROSSING}"
_SCENARIOS = {
    "pilot.scenario.yaml": """\
extends: crossing-pilot
name: pilot
requirements: [CRS-2]
authority: {manifest: release.json, context: {date: null}}
matrix: {world.payload: [0 kg, 180 kg]}
"""
    + _WHOLE_CROSSING,
    "drill.scenario.yaml": """\
extends: crossing-pilot
name: drill
description: The stop command is lost on the wire. It must end as unknown, be retried, and withdraw authority.
requirements: [CRS-3]
authority: {manifest: release.json, context: {date: null}, expect: [unknown_outcome]}
faults:
  - {kind: packet_loss, direction: command, probability: 100 %, when: policy.braking == 1, duration: 90 ms}
effects:
  - {name: stop, when: policy.braking == 1, within: 340 ms, idempotent: true, retries: 2, stops: wheel, expect: unknown}
checks:
  - {name: clear, always: world.clearance >= 0.25 m}
  - {name: stays-at-rest, finally: abs(wheel.velocity) <= 1 rad/s}
duration: 4 s
""",
}


class Stopped(Exception):
    def __init__(self, reason: str, code: int) -> None:
        super().__init__(f"The demo stopped because {reason}. Its files so far are in {Path.cwd()}.")
        self.code = code or 1


def run_release_demo(out: Path) -> dict[str, Any]:
    """Run the demo in a new folder in `out`, and copy its outputs to `out`. Raises Stopped or FileError."""
    out = out.absolute()
    folder = _new_folder(out)
    show_text(f"No hardware is used, so this ends as a rehearsal.\n$ cd {shlex.quote(str(folder))}")
    # The demo uses its own state folder, because it withdraws and restores its asset's authority.
    with contextlib.chdir(folder), tempfile.TemporaryDirectory() as state, environment_variable("TWINRIG_STATE", state):
        _calibrate()
        _map()
        _pilot()
        _sign()
        with zipfile.ZipFile(_OUTPUTS["bundle"]) as bundle:
            gate = GateDocument.model_validate_json(bundle.read(GATE_FILE))
        if gate.decision != "rehearsal" or not all(answer.answered for answer in gate.answers):
            raise Stopped("the gate reported missing evidence", 1)
    outputs = {key: str(_publish(folder, name)) for key, name in _OUTPUTS.items()}
    return (
        {"decision": gate.decision, "source": gate.source, "answers": plain(gate.answers)}
        | outputs
        | {"folder": str(folder)}
    )


def _calibrate() -> None:
    _step("1. Calibrate a twin of the wheel, and validate it on other data")
    _twinrig("ledger init")
    _twinrig(f"run identify commissioning --rig {DEMO_RIG} {_BENCH}")
    _write("wheel.twin.yaml", _shipped("wheel.twin.yaml"))
    _twinrig("calibrate wheel.twin.yaml runs/*-identify-* --out runs/posterior.json")
    _twinrig("validate runs/posterior.json runs/*-commissioning-* --out runs/validation.json")
    _write(_CALIBRATED_RIG, _calibrated_rig())


def _map() -> None:
    _step("2. Map where the policy is safe and useful, with parameters sampled from that posterior")
    _twinrig(f"map {_STUDY}")
    _twinrig("ledger add runs/posterior.json runs/validation.json runs/map")
    _step("3. Run the cases near the pass/fail boundary. The gate accepts a failure that the map predicted")
    _twinrig(f"run runs/map/candidates/*.scenario.yaml --rig {_CALIBRATED_RIG} {_BENCH}", exit_codes=(0, 1))


def _pilot() -> None:
    _step("4. Run the policy in shadow mode, while a slower one is in control")
    _write("shadow.scenario.yaml", _SHADOW)
    _twinrig(f"run shadow.scenario.yaml --rig {_CALIBRATED_RIG} {_BENCH}")
    _step("5. Run it as a pilot within its grant, and then drop its stop command on purpose")
    _write("release.json", _manifest(MapDocument.read(Path("runs/map/map.json")).policy_fingerprint))
    _write("requirements.csv", _REQUIREMENTS)
    for name, text in _SCENARIOS.items():
        _write(name, text + _AS_MAPPED)
    _twinrig(f"run {' '.join(_SCENARIOS)} --rig {_CALIBRATED_RIG} {_BENCH}")
    _twinrig("explain stop-1.2")
    _twinrig("authority restore demo-robot-1 --by 'twinrig demo' --reason 'the stop was lost on purpose'")


def _sign() -> None:
    _step("6. Run the gate, sign the evidence, and verify the bundle as a reviewer would")
    _twinrig("gate release.json --out .", exit_codes=(1,))
    try:
        _twinrig(f"keygen {_PRIVATE_KEY}")
        _twinrig(f"bundle release.json --key {_PRIVATE_KEY}")
    finally:
        Path(_PRIVATE_KEY).unlink(missing_ok=True)
    show_text(f"\nThat key was only for this demo, and identifies nobody. {_PRIVATE_KEY} has been deleted.")
    _twinrig("verify bundle.zip --key key.pub")


def _manifest(policy_fingerprint: str) -> str:
    """Return the shipped pilot manifest, changed to apply to this policy from today and at any hour."""
    keys = json.loads(_shipped("crossing-pilot.release.json"))
    del keys["authority"]["policy"], keys["authority"]["hours"]
    keys["authority"]["valid_from"] = datetime.now(UTC).date().isoformat()
    return json.dumps(keys | {"policy_fingerprint": policy_fingerprint, "requirements": "requirements.csv"}, indent=2)


def _calibrated_rig() -> str:
    """Return the shipped rig, with the posterior as its twin."""
    text = find_file("rig", DEMO_RIG).read_text(encoding="utf-8")
    return re.sub(r"twin:\n( {6}.*\n)+", "twin: {posterior: runs/posterior.json}\n", text)


def _shipped(name: str) -> str:
    return find_file("scenario", "crossing").with_name(name).read_text(encoding="utf-8")


def _step(title: str) -> None:
    show_text(f"\n== {title}")


def _write(name: str, text: str) -> None:
    show_text(f"Wrote {write_file(Path(name), text)}")


def _twinrig(line: str, exit_codes: tuple[int, ...] = (0,)) -> None:
    """Run a command in this process, to save its import time. Errors and signals propagate to the demo command."""
    show_text(f"\n$ twinrig {line}")
    name, *words = shlex.split(line)
    alone = typer.Typer(add_completion=False)
    alone.command()(next(inspect.unwrap(c.callback) for c in app.registered_commands if c.name == name and c.callback))
    command = typer.main.get_command(alone)
    with command.make_context(name, [found for word in words for found in _expanded(word)]) as context:
        code = command.invoke(context) or 0
    if code not in exit_codes:
        raise Stopped(f"`twinrig {name}` exited with {code}", code)


def _expanded(word: str) -> list[str]:
    """Expand a word as a shell would, but quote the path for YAML so that the folder may have any name."""
    if "*" in word:
        return [str(path) for path in sorted(Path().glob(word))]
    path = _POSTERIOR.replace("$PWD", str(Path.cwd()))
    return [word.replace(_POSTERIOR, json.dumps(path, ensure_ascii=False))]


def _new_folder(out: Path) -> Path:
    folder = _unused(out, "release-{}")
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise FileError(f"--out {out}: cannot be written: {error.strerror}. Give another folder.") from error
    return folder


def _publish(folder: Path, name: str) -> Path:
    """Copy an output to the parent folder. A file already there is renamed, unless an earlier demo has a copy."""
    path = folder.parent / name
    earlier = (copy for copy in folder.parent.glob(f"release-*/{name}") if copy.parent != folder)
    if path.exists() and not any(filecmp.cmp(path, copy, shallow=False) for copy in earlier):
        kept = path.rename(_unused(folder.parent, f"{path.stem}-earlier-{{}}{path.suffix}"))
        show_text(f"{path} already existed, and was renamed to {kept.name}")
    return write_file(path, (folder / name).read_bytes())


def _unused(folder: Path, pattern: str) -> Path:
    return next(path for number in itertools.count(1) if not (path := folder / pattern.format(number)).exists())
