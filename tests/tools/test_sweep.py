"""`twinrig sweep`: what it finds, what ends it, and what it refuses before anything moves."""

import json
import signal

import pytest
from typer.testing import CliRunner

from support.lab import EXAMPLES, cruise, profile
from support.pages import Page, in_browser
from support.retries import must_stop
from twinrig import open_run
from twinrig.cli import app
from twinrig.record.events import RunAborted
from twinrig.record.verdict import Verdict
from twinrig.runner.options import Options
from twinrig.runner.results import amend_run
from twinrig.runner.session import execute
from twinrig.tools.sweep.scale import Scale
from twinrig.tools.sweep.search import Search
from twinrig.tools.sweep.setup import prepare_sweep
from twinrig.util.errors import FileError
from twinrig.util.reason_codes import ReasonCode

SPEED, LOSS = "policy.points[1][1]", "faults[0].probability"
BENCH = EXAMPLES / "bench.rig.yaml"  # never armed here, so its port is never opened
LOSSY = {"kind": "packet_loss", "direction": "command", "probability": "20 %"}
SATURATION = {"kind": "saturation", "axis": "wheel", "torque": "0.1 N*m"}
SLOW = {"name": "slow", "always": "wheel.velocity < 50 rad/s"}
LOW_LIMIT = "--set", "axes.wheel.limits.torque=0.25 N*m"


def commanding(lab, condition, **keys):
    """Write a scenario whose verdict changes at an exactly known level of SPEED."""
    return lab.scenario(
        duration="0.4 s", checks=[{"name": "speed", "finally": f"wheel.command.velocity {condition}"}], **keys
    )


@pytest.fixture
def twinrig(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    return lambda *words: CliRunner().invoke(app, [str(word) for word in words])


@pytest.fixture
def sweep(twinrig):
    def run(*words):
        done = twinrig("sweep", "--json", *words)
        return done.exit_code, json.loads(done.stdout)

    return run


def levels(found):
    return [one["level"] for one in found["levels"]]


def test_it_brackets_the_boundary_in_si_and_shows_the_users_unit(lab, sweep):
    code, found = sweep(commanding(lab, "< 17.3 rad/s"), SPEED, "60 rpm", "400 rpm", "--label", "build=7")
    assert (code, found["outcome"], found["converged"], found["unit"]) == (0, "boundary", True, "rad/s")
    assert found["passes_at"] < 17.3 < found["fails_at"] <= found["passes_at"] + found["tolerance"]
    assert found["tolerance"] == pytest.approx(0.356, abs=1e-3)
    assert max(levels(found)) < 25  # the far end was never needed
    run = open_run(found["runs"][0])
    assert (run.result["labels"]["build"], run.result["case"]) == ("7", {SPEED: "60 rpm"})
    page = Page.read(lab.folder / "sweep.html")
    assert f"passes at {found['passes_at'] * 9.549297:.4g} rpm" in page.words
    (line,) = page.traces(mode="lines")
    assert line["y"] == pytest.approx([17.3 - rpm / 9.549297 for rpm in line["x"]], abs=1e-4)
    assert len(line["x"]) == len(found["runs"])


def test_the_failure_may_be_at_the_low_end_and_the_ends_in_either_order(lab, sweep):
    code, found = sweep(commanding(lab, "> 17.3 rad/s"), SPEED, "40 rad/s", "10 rad/s", "--tolerance", "2 rad/s")
    assert code == 0 and found["fails_at"] < 17.3 < found["passes_at"] <= found["fails_at"] + 2


def test_negative_levels_start_nearest_to_zero(lab, sweep):
    _, found = sweep("--tolerance", "5 rad/s", "--", commanding(lab, "> -17.3 rad/s"), SPEED, "-30 rad/s", "-10 rad/s")
    assert levels(found) == [-10, -15, -20] and (found["passes_at"], found["fails_at"]) == (-15, -20)


@pytest.mark.parametrize(
    ("condition", "expected"), [("< 50 rad/s", (0, "passes", 30, None)), ("< 5 rad/s", (1, "fails", None, 10))]
)
def test_both_ends_may_agree(lab, sweep, condition, expected):
    code, found = sweep(commanding(lab, condition), SPEED, "10 rad/s", "30 rad/s")
    assert (code, found["outcome"], found["passes_at"], found["fails_at"]) == expected


def test_running_out_of_runs_is_a_success_only_with_a_bracket(lab, sweep):
    words = commanding(lab, "< 22 rad/s"), SPEED, "10 rad/s", "30 rad/s", "--max-runs"
    code, found = sweep(*words, 2)
    assert (code, found["outcome"], found["fails_at"], len(found["runs"])) == (3, "inconclusive", None, 2)
    code, found = sweep(*words, 4)
    assert (code, found["converged"], found["passes_at"], found["fails_at"]) == (0, False, 20, 25)


def test_a_key_of_the_rig_is_swept_in_lockstep(lab, sweep):
    scenario = lab.scenario(duration="0.4 s", checks=[{"name": "fast", "finally": "wheel.velocity > 15 rad/s"}])
    rig = "--rig", "emulated-odrive", "--as", "lockstep"
    code, found = sweep(scenario, "axes.wheel.limits.torque", "0.02 N*m", "0.1 N*m", "--tolerance", "0.01 N*m", *rig)
    # 15 rad/s in 0.4 s takes 0.015 N*m for the inertia, and 0.012 N*m for friction.
    assert code == 0 and 0.02 <= found["fails_at"] < found["passes_at"] <= 0.04


def test_an_integer_key_gets_only_integers(lab):
    options = Options("emulated-odrive", "lockstep")
    scale = prepare_sweep(str(lab.scenario()), "axes.wheel.node", Scale.parse("1", "10"), options).scale
    assert (scale.steps(4), scale.between(3, 6), scale.between(3, 4)) == ([1, 3, 6, 8, 10], 4, None)
    assert not prepare_sweep(str(lab.scenario(faults=[LOSSY])), LOSS, Scale.parse("0", "1"), options).scale.is_integer


@pytest.mark.parametrize("ends", [("0", "1e-7"), ("-3", "1e6"), ("999.999", "1000"), ("0.1", "0.7")])
def test_bisection_always_reaches_the_tolerance(ends):
    scale = Scale.parse(*ends)
    for share in (0.001, 0.37, 0.999):
        low, high, boundary = scale.low, scale.high, scale.low + share * (scale.high - scale.low)
        for _ in range(10):
            if (middle := scale.between(low, high)) is not None:
                assert low < float(scale.text(middle)) < high
                low, high = (middle, high) if middle < boundary else (low, middle)
        assert high - low <= 1.001 * scale.tolerance


def test_a_level_passes_only_with_every_case_of_the_matrix(lab, sweep):
    limits = [f"wheel.command.velocity < {limit} rad/s" for limit in (27, 17)]
    scenario = commanding(lab, "< 0 rad/s", matrix={"seed": [1, 2], "checks[0].finally": limits, SPEED: ["10 rad/s"]})
    code, found = sweep(scenario, SPEED, "10 rad/s", "30 rad/s", "--tolerance", "5 rad/s")
    assert (code, found["passes_at"], found["fails_at"], len(found["runs"])) == (0, 15, 20, 12)
    assert [open_run(path).result["seed"] for path in found["levels"][0]["runs"]] == [1, 1, 2, 2]


def test_a_fault_without_effect_is_valid_labelled_and_no_evidence(lab, sweep):
    scenario = lab.scenario(faults=[SATURATION], checks=[{"name": "fast", "finally": "wheel.velocity > 18 rad/s"}])
    code, found = sweep(scenario, "faults[0].torque", "0.005 N*m", "0.3 N*m", "--tolerance", "0.03 N*m")
    first = found["levels"][0]
    assert (code, first["level"], first["verdict"], first["faults_without_effect"]) == (0, 0.3, "pass", ["saturation"])
    assert found["fails_at"] < found["passes_at"]
    assert "saturation had no effect" in Page.read(lab.folder / "sweep.html").words
    code, found = sweep(scenario, "faults[0].torque", "0.2 N*m", "0.3 N*m")
    assert (code, found["outcome"]) == (3, "inconclusive")


def test_every_run_is_overridden_even_at_the_written_level(lab, sweep):
    for key, ends in ((LOSS, ("20 %", "40 %")), ("axes.wheel.limits.torque", ("0.4 N*m", "0.5 N*m"))):
        _, found = sweep(lab.scenario(faults=[LOSSY], matrix={LOSS: ["20 %"]}), key, *ends, "--max-runs", 2)
        for run in map(open_run, found["runs"]):
            assert run.result["definition"]["overrides"] == [f"{key}={run.result['case'][key]}"]
            assert run.result["labels"] == {"sweep.id": found["id"]}


def test_invalid_runs_are_never_passes(lab, sweep):
    code, found = sweep(lab.scenario(duration="0.4 s", checks=None), SPEED, "10 rad/s", "30 rad/s")
    assert (code, found["outcome"], found["passes_at"], found["fails_at"]) == (3, "inconclusive", None, None)


def test_an_invalid_mild_end_does_not_hide_the_boundary(lab, sweep):
    scenario = lab.scenario(checks=[{"name": "short", "always": "wheel.position < 11 rad"}])
    code, found = sweep(scenario, "duration", "0.2 s", "1 s", "--tolerance", "0.2 s")
    assert (code, found["levels"][0]["verdict"], found["passes_at"], found["fails_at"]) == (0, "invalid", 0.6, 0.8)
    assert "0.2 s is invalid" in found["notes"][0]


def test_a_trip_is_no_failure_but_a_failure_below_it_is_found(lab, sweep):
    def pushing(limit):
        policy = profile("torque", ("0 s", "0 N*m"), ("0.01 s", "0.02 N*m"))
        return lab.scenario(policy=policy, checks=[{"name": "x", "always": f"wheel.command.torque < {limit}"}])

    ends = SPEED, "0.02 N*m", "0.3 N*m", "--tolerance", "0.005 N*m", "--set", "axes.wheel.twin.inertia=3e-4 kg*m^2"
    code, found = sweep(pushing("1 N*m"), *ends)
    assert (code, found["outcome"], found["fails_at"], found["levels"][1]["verdict"]) == (
        5,
        "inconclusive",
        None,
        "aborted",
    )
    code, found = sweep(pushing("0.024 N*m"), *ends)
    assert (code, found["levels"][1]["verdict"]) == (0, "aborted") and found["passes_at"] < 0.024 <= found["fails_at"]


def search_of(lab, scenario=None, key=SPEED, ends=("10 rad/s", "30 rad/s"), rig="sim"):
    scenario = scenario or commanding(lab, "< 22 rad/s")
    return Search(prepare_sweep(str(scenario), key, Scale.parse(*ends), Options(rig, runs=lab.runs)))


@pytest.mark.parametrize("code", [ReasonCode.STOP_NOT_CONFIRMED, ReasonCode.OPERATOR_STOP, ReasonCode.INTERRUPTED])
def test_a_stop_ends_the_sweep_at_once(lab, code):
    search = search_of(lab)

    def run(graph):
        done = execute(graph, search.sweep.options).wait()
        return amend_run(done, RunAborted(code=code, reason="stopped")) if search.runs else done

    search.carry_out(run)
    assert (len(search.runs), search.outcome, search.exit_code, search.passes_at) == (2, "stopped", 5, 10)


def test_a_level_that_is_interrupted_between_its_seeds_is_no_pass(lab):
    search = search_of(lab, commanding(lab, "< 22 rad/s", matrix={"seed": [1, 2]}))

    def run(graph):
        if len(search.runs) == 3:
            raise KeyboardInterrupt
        return execute(graph, search.sweep.options).wait()

    search.carry_out(run)
    assert (search.exit_code, search.passes_at, search.fails_at) == (5, 10, None)


def test_an_edit_during_the_sweep_ends_it(lab):
    scenario = commanding(lab, "< 22 rad/s")
    search = search_of(lab, scenario)

    def run(graph):
        scenario.write_text(scenario.read_text().replace("22 rad/s", "50 rad/s"))
        return execute(graph, search.sweep.options).wait()

    search.carry_out(run)
    assert (len(search.runs), search.exit_code) == (1, 2)


@pytest.mark.parametrize(("late", "exit_code"), [({1}, 0), (set(range(1, 99)), 3)])
def test_a_late_run_is_made_again_once(lab, late, exit_code):
    search = search_of(lab)

    def run(graph):
        done = execute(graph, search.sweep.options).wait()
        if len(search.runs) in late:
            done.evaluation.verdict, done.evaluation.reasons = Verdict.INVALID, ["late"]
            done.evaluation.reason_codes = [ReasonCode.TIMING_BUDGET_EXCEEDED]
        return done

    search.carry_out(run)
    assert [one.evaluation.case[SPEED] for one in search.runs[:3]] == ["10 rad/s", "15 rad/s", "15 rad/s"]
    assert (search.exit_code, search.runs[3].evaluation.case[SPEED] != "15 rad/s") == (exit_code, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([LOSS, "0 %", "150 %"], "at most 100 %"),
        ([LOSS, "5 %", "0.05"], "two different levels"),
        ([LOSS, "0 s", "1 s"], "no dimension"),
        ([LOSS, "1 s", "10 %"], "LOW is 1 s"),
        ([LOSS, "0", "lots"], "HIGH is 'lots'"),
        (["faults[0].probabilty", "0", "1"], "probability"),
        ([f"{LOSS}=0.1", "0", "1"], "the key alone"),
        (["seed", "0", "9"], "no level"),
        ([LOSS, "0", "50 %", "--tolerance", "1"], "less than 50 %"),
        ([LOSS, "0", "50 %", "--tolerance", "0"], "at least"),
        ([LOSS, "0", "1", "--max-runs", "1"], "two levels take 2 runs"),
        ([LOSS, "0", "1", "--set", "faults.packet_loss.probability=0.3"], "the sweep sets that key"),
        ([LOSS, "0", "1", "--start-at", "middle"], "low or high"),
        ([LOSS, "0", "1", "--out", "page.pdf"], "HTML"),
        ([LOSS, "0", "1", "--label", "sweep.id=1"], "only `twinrig sweep`"),
        (["axes.wheel.limits.torque", "0.1 N*m", "0.2 N*m", "--rig", BENCH], "real rig's limits"),
        (["axes.wheel.watchdog", "100 ms", "200 ms", "--rig", BENCH], "real rig's limits"),
    ],
)
def test_bad_input_runs_nothing(lab, sweep, words, message):
    code, found = sweep(lab.scenario(faults=[LOSSY]), *words)
    assert code == 2 and message in found["error"] and not lab.runs.exists()


def test_a_scenario_under_authority_is_refused(lab, sweep):
    code, found = sweep("crossing-pilot", "duration", "5 s", "9 s")
    assert code == 2 and "authority cannot be used in a sweep" in found["error"] and not lab.runs.exists()


def test_on_a_bench_only_gains_and_models_of_the_rig_can_be_swept(lab):
    rig = lab.rig("emulated-odrive-ascii", {"links.uart.channel": str(lab.folder / "absent")})
    assert search_of(
        lab, key="axes.wheel.configure[axis0.controller.config.vel_gain]", ends=("1", "2"), rig=rig
    ).sweep.is_on_bench
    with pytest.raises(FileError, match="safeguard"):
        search_of(lab, key="axes.wheel.configure[axis0.controller.config.vel_limit]", ends=("1", "2"), rig=rig)


def test_an_unarmed_bench_blocks_at_the_mild_end(lab, sweep):
    words = lab.scenario(faults=[SATURATION]), "faults[0].torque", "0.01 N*m", "9 N*m", "--rig", BENCH
    for options, first in (((), "9 N*m"), (("--start-at", "low"), "0.01 N*m")):
        code, found = sweep(*words, *options)
        (run,) = map(open_run, found["runs"])
        assert (code, found["passes_at"], run.result["case"]) == (4, None, {"faults[0].torque": first})


@pytest.mark.realtime
def test_on_a_bench_a_failure_under_the_mildest_fault_ends_the_sweep(lab, serve, sweep):
    scenario = commanding(lab, "< 5 rad/s", faults=[LOSSY])
    code, found = sweep(scenario, LOSS, "0 %", "40 %", "--rig", serve().rig, "--arm")
    assert (code, levels(found), found["fails_at"]) == (1, [0], 0)


@pytest.mark.realtime
def test_ctrl_c_stops_the_motor_and_the_sweep(lab, serve):
    bench = serve()
    process = bench.spawn(
        "twinrig", "sweep", lab.scenario(duration="60 s", policy=cruise()), SPEED, "20 rad/s", "30 rad/s"
    )
    bench.wait_until_turning()
    process.send_signal(signal.SIGINT)
    bench.wait_until_stopped()
    assert process.wait(60) == 5 and "STOPPED" in bench.output
    with must_stop():
        (run,) = map(open_run, lab.runs.iterdir())
        assert run.result["stop"]["confirmed"]


@pytest.mark.slow
def test_the_page_is_drawn_and_links_to_its_runs(lab, twinrig):
    done = twinrig("sweep", commanding(lab, "< 17 rad/s"), SPEED, "10 rad/s", "30 rad/s", "--tolerance", "5 rad/s")
    assert done.stdout.startswith(f"BOUNDARY  {SPEED} passes at 15 rad/s, and fails at 20 rad/s.")
    page, console = in_browser(lab.folder / "sweep.html")
    assert console == [] and f"{SPEED} (rad/s)" in page.drawn


def test_a_key_without_effect_is_inconclusive(lab, twinrig):
    key, ends = "timing.max_gap", ("20 ms", "200 ms")
    done = twinrig("sweep", lab.scenario(), key, *ends, "--rig", "emulated-odrive", "--as", "sim")
    assert done.exit_code == 3 and "has no effect" in done.stdout


@pytest.mark.parametrize("record", [None, {"segment": "1 s"}])
def test_a_level_that_was_clamped_has_not_passed(lab, sweep, record):
    policy = profile("torque", ("0 s", "0 N*m"), ("0.02 s", "0.1 N*m"), ("0.04 s", "0 N*m"))
    scenario = lab.scenario(policy=policy, duration="0.2 s", record=record, checks=[SLOW])
    code, found = sweep(scenario, SPEED, "0.1 N*m", "0.5 N*m", "--tolerance", "0.1 N*m", *LOW_LIMIT)
    assert (code, found["outcome"], found["passes_at"], found["fails_at"]) == (3, "inconclusive", 0.2, None)
    assert [(one["verdict"], one["clamped"]) for one in found["levels"]] == [("pass", [])] * 2 + [
        ("invalid", ["wheel"])
    ]
    assert "0.3 N*m was never sent" in found["notes"][0]
    assert "the command of wheel was clamped" in Page.read(lab.folder / "sweep.html").words


@pytest.mark.parametrize(
    ("words", "checks"),
    [
        (("policy.points[1][0]", "0.01 s", "0.03 s"), []),
        ((SPEED, "0.3 N*m", "0.5 N*m"), [{"name": "clamps", "eventually": "wheel.clamped > 0.5"}]),
    ],
)
def test_a_clamp_that_is_checked_or_spares_the_level_is_a_note(lab, sweep, words, checks):
    policy = profile("torque", ("0 s", "0 N*m"), ("0.02 s", "0.3 N*m"), ("0.04 s", "0 N*m"))
    code, found = sweep(lab.scenario(policy=policy, duration="0.2 s", checks=[SLOW, *checks]), *words, *LOW_LIMIT)
    assert (code, found["outcome"]) == (0, "passes")
    assert "clamped the command of wheel" in found["notes"][0]
