"""Builds the commands that the gate suggests. Words in capitals are placeholders, so a decision contains no paths."""

import shlex

from twinrig.schema.manifest import ManifestConfig

MAP = "twinrig map STUDY --out RUNS/map"
TUNE = "twinrig tune STUDY"
START_LEDGER = "twinrig ledger init --runs RUNS"
ENTER = "twinrig ledger add RUN --runs RUNS"
CHECK_LEDGER = "twinrig ledger check --runs RUNS"


def calibrate(axis: str) -> str:
    return f"twinrig calibrate TWIN DATA --out RUNS/{_file_of(axis, 'posterior')}"


def validate(axis: str) -> str:
    return f"twinrig validate POSTERIOR OTHER_DATA --out RUNS/{_file_of(axis, 'validation')}"


def _file_of(axis: str, kind: str) -> str:
    return shlex.quote(f"{axis}-{kind}.json" if axis else f"{kind}.json")


def run(config: ManifestConfig, scenario: str | None = None, *options: str, hardware: bool = True) -> str:
    """Return a `twinrig run` command. `scenario` must already be quoted, and defaults to the manifest's."""
    words = [*options, *(("--rig", "RIG", "--arm", "--require", "hardware") if hardware else ()), "--runs", "RUNS"]
    for label, value in (("build", config.build), ("asset", config.asset_id if hardware else None)):
        words += ["--label", f"{label}={value}"] if value else []
    return f"twinrig run {scenario or shlex.quote(config.scenario or 'SCENARIO')} {shlex.join(words)}"


def show(path: str | None) -> str:
    return f"twinrig show RUNS/{shlex.quote(path)}" if path else CHECK_LEDGER


def restore(asset: str) -> str:
    return f"twinrig authority restore {shlex.quote(asset)} --by NAME --reason TEXT --runs RUNS"
