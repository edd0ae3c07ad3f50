"""Complete evidence for a release of the crossing policy, which tests then change one piece at a time.

The runs are made on an emulator. The analyses are stored samples with some keys replaced, so that a test can choose
what they show.
"""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from support.evidence import edit_json, relabel_as_hardware
from support.lab import ROOT, SAMPLES, assignments
from twinrig.analysis.run import open_run
from twinrig.ledger.append import enter_run, ledger_of
from twinrig.release.gate.decision import decide
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.util.documents import read_stored, sha256_of, stamped, write_stored

EPISODES = 2000
CANDIDATES = {"near": {"world.latency": 0.14}, "over": {"world.latency": 0.9}}
CHECKS = ["clear", "waits-at-the-boundary", "no-needless-stop", "gets-across"]
CLEAR = {"name": "clear", "kind": "always", "expression": "world.clearance >= 0.25 m", "between_s": None}
_SAMPLE_FILES = {
    **{kind: f"calibration-1/{kind}.json" for kind in ("posterior", "validation", "track")},
    **{kind: f"{kind}-1.json" for kind in ("map", "transfer")},
}
_WINDOWED = [{"name": "clear", "always": "world.clearance >= 0.25 m", "between": ["0 s", "0.5 s"]}]
_SPEED = {"policy.approach_speed": "1.1 m/s"}
_CRAWL = {
    "policy.approach_speed": "0.11 m/s",
    "checks": [
        {"name": "clear", "always": "world.clearance >= 0.25 m"},
        {"name": "short", "always": "world.done == 0"},
    ],
}


def manifest_keys():
    keys = json.loads((ROOT / "scenarios" / "crossing-pilot.release.json").read_text())
    keys["authority"] |= {"valid_from": f"{datetime.now(UTC):%Y-%m-%d}"}
    del keys["authority"]["hours"]
    keys["policy_acceptance"] |= {"posterior_coverage_required": 0.98, "maximum_violation_probability": 0.01}
    return keys | {"real_posterior": {"control_latency_ms": {"credible_interval": [62, 141]}}}


def make_runs(lab):
    """Make the runs with their own state folder, since a module-scoped fixture has none."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWINRIG_STATE", str(lab.folder / "state"))
        return _run_all(lab)


def _run_all(lab):
    """Return the run folders by name."""
    manifest = lab.write("pilot.json", json.dumps(manifest_keys()))
    pilot = {"authority.manifest": str(manifest), "authority.context.date": datetime.now(UTC).isoformat()}
    full = pilot | {"world.payload": "180 kg"}
    wanted = {
        "near": ("crossing", _SPEED | {"name": "near", "world.latency": "0.14 s"}),
        "over": ("crossing", _SPEED | {"name": "over", "world.latency": "0.9 s"}),
        "comfortable": ("crossing", _SPEED | {"name": "near", "world.latency": "0.07 s"}),
        "windowed": ("crossing", _SPEED | {"name": "windowed", "world.miss_probability": "100 %", "checks": _WINDOWED}),
        "shadow": ("crossing-shadow", {}),
        "crawling shadow": ("crossing-shadow", _CRAWL),
        "pilot": ("crossing-pilot", full),
        "light pilot": ("crossing-pilot", pilot),
        "unknown stop": ("crossing-pilot", full | {"effects[0].within": "4 ms"}),
    }
    runs = {}
    for name, (scenario, changes) in wanted.items():
        runs[name] = lab.run(scenario, test_values=assignments(changes), labels={"asset": "demo-robot-1"}).path
        # Each case starts its own ledger.
        ledger_of(lab.runs).unlink(missing_ok=True)
        (runs[name] / "ledger-heads.jsonl").unlink(missing_ok=True)
    return runs


def recording(sha256, **changes):
    """Return the entry by which an analysis lists one of its recordings."""
    usual = {"name": "log.csv", "source": "imported", "date": datetime.now(UTC).isoformat(), "notes": [], "marks": []}
    return usual | {"sha256": sha256, "content_sha256": sha256, "rows": 1000, "duration_s": 2.0} | changes


def sample(kind):
    """Return the content of a stored analysis, without its format, kind and creation time."""
    content = read_stored(SAMPLES / _SAMPLE_FILES[kind], kind)
    return {key: value for key, value in content.items() if key not in ("format", "kind", "created")}


def with_inertia(low, high):
    """Return a posterior's `parameters`, with this credible interval for the inertia."""
    parameters = sample("posterior")["parameters"]
    return parameters | {"inertia": parameters["inertia"] | {"low": low, "median": (low + high) / 2, "high": high}}


def _variable(unit, low, high):
    provenance = {"source": "site survey", "uncertainty": "10 %", "observed": "2026-01-05", "out_of_range": "refuse"}
    shape = {"distribution": "uniform", "low": low, "median": (low + high) / 2, "high": high, "range": [None, None]}
    return {"unit": unit, "family": "dynamics", "out_of_range_share": 0.0, **shape, **provenance}


class Release:
    """A folder of evidence. With `hardware`, the emulated runs and the analyses are only relabelled as hardware."""

    def __init__(self, folder, made, hardware):
        self.folder, self.runs, self._made = folder, folder / "runs", made
        self.source = "hardware" if hardware else "emulated"
        self.fingerprint = json.loads((made["near"] / "identities.json").read_text())["policy_fingerprint"]
        self.keys = manifest_keys() | {"policy_fingerprint": self.fingerprint}
        self.folders = {}
        self.add("near", "over", "shadow", "pilot")
        self.write_twin()
        self.write_map()

    def add(self, *names):
        for name in names:
            self.folders[name] = Path(shutil.copytree(self._made[name], self.runs / self._made[name].name))
            if self.source == "hardware":
                relabel_as_hardware(self.folders[name])

    def remove(self, name):
        shutil.rmtree(self.folders.pop(name))

    def edit(self, path, change):
        edit_json(self.runs / path, change)

    def enter(self):
        for folder in self.folders.values():
            enter_run(ledger_of(self.runs), open_run(folder))

    def decide(self, now=None, enter=True):
        if enter:
            self.enter()
        (self.folder / "release.json").write_text(json.dumps(self.keys))
        return decide(self.folder / "release.json", self.runs, now)

    def write(self, path, kind, **changes):
        content = sample(kind) | {"name": "wheel", "source": self.source} | changes
        return write_stored(self.runs / path, stamped(kind, content))

    def write_posterior(self, path, **changes):
        content = {"data": [recording("fitted")], "parameters": with_inertia(0.9, 1.1)}
        return self.write(path, "posterior", **content | changes)

    def write_twin(self, **changes):
        self.posterior = sha256_of(self.write_posterior("twin/posterior.json", **changes))
        self.write_validation("twin/validation.json")

    def write_validation(self, path, **changes):
        held_out = RunEvidence.from_folder(self._made["over"], "over").recording_sha256
        content = {"data": [recording(held_out)], "posterior_sha256": self.posterior}
        return self.write(path, "validation", **content | changes)

    def write_map(self, unsafe_above_kg=np.inf, useful=True, baseline_s=9.0, folder="map", unsafe_above_mps=np.inf):
        """Write a map that claims a very low violation probability, whatever its episodes show."""
        rng = np.random.default_rng(0)
        payloads, latencies = rng.uniform(0, 180, EPISODES), rng.uniform(0.06, 0.15, EPISODES)
        speeds = np.random.default_rng(1).uniform(0.5, 1.2, EPISODES)
        varied = {"world.initial_speed": _variable("m/s", 0.5, 1.2)} if unsafe_above_mps < np.inf else {}

        is_unsafe = (payloads > unsafe_above_kg) | (speeds > unsafe_above_mps)

        def rows(stage, policy, travel_s):
            violated = is_unsafe & (policy == "policy")
            words = {"stage": stage, "policy": policy, "model": "nominal"}
            same = words | {"weight": 1.0, "useful": useful or policy != "policy"}
            return pa.table(
                {key: [value] * EPISODES for key, value in same.items()}
                | {"episode": np.arange(EPISODES), "world.payload": payloads, "world.latency": latencies}
                | dict.fromkeys(("margin", *(f"check.{name}" for name in CHECKS)), np.where(violated, -0.1, 0.5))
                | {"violated": violated, "world.initial_speed": speeds}
                | {"metric.travel_time": travel_s + rng.normal(0, 0.1, EPISODES)}
            )

        tables = [rows("plain", "policy", 7.0), rows("plain", "slow", baseline_s), rows("coverage", "policy", 7.0)]
        (self.runs / folder).mkdir(exist_ok=True)
        parquet.write_table(pa.concat_tables(tables), self.runs / folder / "episodes.parquet")
        margins = {"near": {"nominal": 0.3, "flexible": -0.1}, "over": {"nominal": 0.01, "flexible": -9.0}}
        stored = sample("map")
        policy, gain = stored["policies"]["policy"], {"difference": -2.0, "low": -2.1, "high": -1.9}
        self.write(
            f"{folder}/map.json",
            "map",
            source="simulated",
            policy_fingerprint=self.fingerprint,
            episodes_sha256=sha256_of(self.runs / folder / "episodes.parquet"),
            checks=CHECKS,
            check_definitions=[CLEAR],
            useful=["world.travel_time < 10 s"],
            faults=[{"name": "delay", "kind": "delay", "family": "timing"}],
            repeats=3,
            is_random=True,
            plane=None,
            notes=[],
            envelope=stored["envelope"]
            | {
                "variables": {
                    "world.payload": _variable("kg", 0.18, 179.8),
                    "world.latency": _variable("s", 0.06, 0.15),
                    **varied,
                },
                "correlations": [["world.payload", "world.latency", 0.1]],
                "modes": [{"name": name, "probability": 0.5, "variables": []} for name in ("dry", "wet")],
                "exclusions": ["ice"],
                "posterior_sha256": self.posterior,
            },
            violation_probability=stored["violation_probability"] | {"estimate": None, "low": 0.0, "high": 1e-9},
            coverage=stored["coverage"] | {"of": "posterior", "estimate": useful * float(np.mean(~is_unsafe))},
            policies={
                "policy": policy | {"role": "candidate", "fingerprint": self.fingerprint},
                "slow": policy | {"role": "baseline", "fingerprint": "b" * 64},
            },
            against_baseline={
                "beats": True,
                "reasons": [],
                "objective": "travel_time",
                "metrics": {"travel_time": {"unit": "s", "better": "lower", **gain}},
            },
            rivals=["flexible"],
            candidates=[
                {"name": name, "file": f"candidates/{name}.scenario.yaml", "values": values, "margins": margins[name]}
                | {"episode": 0, "disagree": True, "checks": dict.fromkeys(CHECKS, margins[name]["nominal"])}
                for name, values in CANDIDATES.items()
            ],
        )
