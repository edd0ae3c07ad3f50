"""`stop CAMPAIGN`: every rig at once, each in a process of its own, so that none waits for another's trouble."""

import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from twinrig.bench.interrupts import deferring_signals
from twinrig.cli.output import present
from twinrig.evidence.verdict import Verdict

CAMPAIGN_SUFFIXES = (".campaign.yaml", ".campaign.yml")


def stop_campaign(path: Path, options: Sequence[str], as_json: bool) -> int:
    """Raises FileError."""
    from twinrig.files.campaign import rigs_named_in

    rigs = rigs_named_in(path)
    with deferring_signals(), ThreadPoolExecutor(len(rigs)) as threads:
        stops = list(threads.map(lambda rig: _stop(rig, options), rigs))
    is_confirmed = all(stop["confirmed"] for stop in stops)
    lines = [f"{stop['file']}: {line}" for stop in stops for line in stop_lines(stop)]
    present(as_json, {"confirmed": is_confirmed, "rigs": stops}, "\n".join(lines))
    return 0 if is_confirmed else Verdict.ABORTED.exit_code


def stop_lines(stop: dict[str, Any]) -> list[str]:
    return [
        *stop["notes"],
        *(
            f"{name}: {'stopped' if axis['confirmed'] else 'STOP NOT CONFIRMED'}: {axis['found']}"
            for name, axis in stop["axes"].items()
        ),
    ]


def _stop(rig: str, options: Sequence[str]) -> dict[str, Any]:
    """What it says on stderr is kept for later, since a print can block for ever."""
    words = [sys.executable, "-P", "-m", "twinrig", "stop", "--json", *options, "--", rig]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", start_new_session=True)
    try:
        stop = dict(json.loads(done.stdout))
    except ValueError:
        stop = {"error": f"its process ended with status {done.returncode}"}
    if "error" in stop:
        return {"file": rig, "confirmed": False, "axes": {}, "notes": [f"STOP NOT CONFIRMED: {stop['error']}"]}
    return {"file": rig, **stop, "notes": done.stderr.splitlines() + stop["notes"]}
