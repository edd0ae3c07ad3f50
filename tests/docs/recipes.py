"""What each page needs before its commands can be typed, and every departure from a command as it is written."""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from docs.terminal import as_flags

from docs import manual
from support.lab import ROOT
from support.pty_bus import PtyBus
from support.roles import CRUISE, LONG_TIMEOUTS, slower_example_dbc

ADAPTER = "/dev/ttyACM0"
_SLOW_DRIVE_FLAGS = f"{as_flags(LONG_TIMEOUTS)} --set axes.wheel.file=$PWD/slower.dbc"
_SLOW_CRUISE_FLAGS = f"{_SLOW_DRIVE_FLAGS} {as_flags(CRUISE)}"
_PRIVATE_ALIAS = "--set links.ecu.alias=$PWD/../twinrig-ecu"


def project(terminal):
    terminal.run("twinrig init")


def bench(terminal):
    """The project's rig leads to an emulator."""
    terminal.ports[ADAPTER] = _emulate(terminal, f"emulated-odrive --set axes.wheel.node=0 {as_flags(LONG_TIMEOUTS)}")
    project(terminal)


def _emulate(terminal, arguments):
    said = terminal.start(f"twinrig emulate {arguments}")
    return next(word for word in said.split() if word.startswith("/dev/pts/"))


def copy_of(*paths):
    def prepare(terminal):
        for path in paths:
            shutil.copy(ROOT / path, terminal.folder)

    return prepare


def after(page, count=None):
    """It goes on from the first commands of another page."""

    def prepare(terminal):
        RECIPES[page].prepare(terminal)
        for command in manual.block_commands(page)[:count]:
            terminal.follow(command)

    return prepare


def _checkout_and_observed_bus(terminal):
    """On the adapter's bus, the example controller runs an emulated drive."""
    for folder in ("docs", "rigs", "tests"):
        (terminal.folder / folder).symlink_to(ROOT / folder)
    (terminal.folder / "slower.dbc").write_text(slower_example_dbc())
    bus = terminal.cleanup.enter_context(closing(PtyBus(_emulate(terminal, f"emulated-dbc {_SLOW_DRIVE_FLAGS}"))))
    terminal.start(f"python tests/support/example_ecu.py {bus.ecu.channel} slower.dbc")
    terminal.ports[ADAPTER] = bus.twinrig.channel


@dataclass(frozen=True)
class Recipe:
    prepare: Callable = project
    is_realtime: bool = False
    run_by: str = ""  # another test, which runs these very commands


def _nothing(terminal):
    pass


_WALK = "tests/cli/test_release_demo.py::test_the_demo_ends_as_a_verified_rehearsal"
_MONITOR = "tests/cli/test_monitor.py::test"
RECIPES = {
    "CONTRIBUTING.md": Recipe(run_by="tests/docs/test_new_user.py::test_make"),
    "README.md": Recipe(run_by="tests/docs/test_new_user.py::test_the_readme_works_from_a_wheel"),
    "docs/authority.md": Recipe(),
    "docs/bench.md": Recipe(bench, is_realtime=True),
    "docs/blocks.md": Recipe(),
    "docs/bundles.md": Recipe(after("docs/gate.md")),
    "docs/calibration.md": Recipe(copy_of("scenarios/wheel.twin.yaml")),
    "docs/checks.md": Recipe(),
    "docs/crossing.md": Recipe(),
    "docs/drivers/README.md": Recipe(),
    "docs/drivers/cia402.md": Recipe(),
    "docs/drivers/dbc.md": Recipe(),
    "docs/drivers/damiao.md": Recipe(),
    "docs/drivers/moteus.md": Recipe(),
    "docs/drivers/robstride.md": Recipe(),
    "docs/drivers/odrive.md": Recipe(),
    "docs/drivers/mapping.md": Recipe(),
    "docs/drivers/packet.md": Recipe(),
    "docs/drivers/servos.md": Recipe(),
    "docs/sdk.md": Recipe(),
    "docs/drivers/vesc.md": Recipe(),
    "docs/files.md": Recipe(),
    "docs/faults.md": Recipe(),
    "docs/firmware.md": Recipe(),
    "docs/first-hour.md": Recipe(bench, is_realtime=True),
    "docs/foreign.md": Recipe(is_realtime=True),
    "docs/gate.md": Recipe(),
    "docs/instruments.md": Recipe(),
    "docs/ledger.md": Recipe(),
    "docs/links.md": Recipe(),
    "docs/logs.md": Recipe(),
    "docs/maps.md": Recipe(),
    "docs/measure.md": Recipe(),
    "docs/nightly.md": Recipe(),
    "docs/performance.md": Recipe(),
    "docs/plants.md": Recipe(),
    "docs/procedures.md": Recipe(),
    "docs/release.md": Recipe(run_by=_WALK),
    "docs/replay.md": Recipe(),
    "docs/restbus.md": Recipe(copy_of("rigs/example-drive.dbc")),
    "docs/results.md": Recipe(),
    "docs/rigs.md": Recipe(is_realtime=True),
    "docs/robots.md": Recipe(),
    "docs/roles.md": Recipe(_checkout_and_observed_bus, is_realtime=True),
    "docs/running.md": Recipe(is_realtime=True),
    "docs/safety.md": Recipe(),
    "docs/scenarios.md": Recipe(),
    "docs/sweeps.md": Recipe(),
    "docs/endurance.md": Recipe(),
    "docs/tracking.md": Recipe(after("docs/calibration.md", 3)),
    "docs/transfer.md": Recipe(),
    "docs/trends.md": Recipe(),
    "docs/tuning.md": Recipe(),
    "docs/tutorial.md": Recipe(_nothing, is_realtime=True),
    "docs/unattended.md": Recipe(),
    "docs/validity.md": Recipe(),
}

RUN_ELSEWHERE = {
    "twinrig init": "tests/cli/test_commands.py::test_init_makes_a_project_that_passes_and_overwrites_nothing",
    "twinrig demo release": _WALK,
    "twinrig demo robot": "tests/cli/test_robot_demo.py::test_the_robot_walks_and_the_sweep_finds_where_it_falls",
    # These need a terminal.
    "twinrig monitor first.rig.yaml": f"{_MONITOR}_without_arm_the_pages_show_frames_and_parameters_and_no_key_enables",
    "twinrig monitor first.rig.yaml --arm": f"{_MONITOR}_the_keys_enable_jog_and_disable_an_axis",
}

_SMALL_EFFORT = {"draws": 256, "rare": 1024, "most": 256, "coverage": 256, "grid": 5}
_SMALL_MAP = as_flags(
    {"policies": {}, "candidates": 2, "effort": _SMALL_EFFORT, "accept": {"violation_probability": 0.05}}
)
_SMALL_TUNING = {"seeds": 1, "ablation": "none", "draws": 64, "generations": 3, "evaluation": 256}
# Words that are added to a command.
ADDED = {
    # A controller in plain Python may be kept waiting on a busy computer.
    "twinrig run docs/roles/ecu-cruise.scenario.yaml --rig ecu-served": f"{_SLOW_CRUISE_FLAGS} {_PRIVATE_ALIAS}",
    "twinrig run docs/roles/ecu-cruise.scenario.yaml --rig ecu-gateway": f"{_SLOW_CRUISE_FLAGS} {_PRIVATE_ALIAS}",
    f"twinrig run docs/roles/ecu-cruise.scenario.yaml --rig ecu-observed --set links.can0.channel={ADAPTER}": (
        _SLOW_CRUISE_FLAGS
    ),
    # `make test-slow` runs these files whole in any case.
    "pytest -s tests/calibration/test_intervals.py": "-k a_few_truths",
    "pytest -m slow -s tests/calibration/test_tracking.py": "-k a_gap_in_a_log",
    "pytest -s tests/studies/test_rare_events.py tests/studies/test_boundary.py": "-k 'no_failure_seen or islands'",
    # These take minutes at their full effort.
    "twinrig map crossing": _SMALL_MAP,
    "twinrig transfer crossing runs": _SMALL_MAP,
    "twinrig tune crossing": as_flags({f"tune.{key}": value for key, value in _SMALL_TUNING.items()}),
}

# What narrows each target of make, as variables of its environment.
MAKE = {
    "make demo": {},
    "make test": {"PYTEST_ARGS": "tests/cli/test_commands.py -k 'test_lint or test_demo'"},
    "make test-slow": {"PYTEST_ARGS": "tests/docs/test_pages.py -k 'restbus or rigs.md'"},
    "make format": {},
    "make lint": {},
    "make reference": {},
    "make docs": {},
    "make bench": {"BENCH_ARGS": "--quick work"},
}
