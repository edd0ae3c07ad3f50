"""A campaign file becomes a schedule, or is refused before anything is opened."""

from dataclasses import replace

import pytest

from support.campaigns import record_attempt, record_end, write_campaign
from support.lab import ODRIVE
from twinrig.campaign.resume import start_or_resume
from twinrig.campaign.rigs import group_by_shared_resources, load_rig_slots
from twinrig.campaign.schedule import make_schedule
from twinrig.campaign.schema import MAX_TESTS, load_campaign
from twinrig.runner.options import Options
from twinrig.util.errors import FileError

LOCKSTEP = {"rig": ODRIVE, "as": "lockstep"}


def schedule(lab, *arguments, **keys):
    return make_schedule(load_campaign(write_campaign(lab, *arguments, **keys)), Options(runs=lab.runs))


def test_jobs_are_in_seed_order(lab):
    lab.scenario(name="a", matrix={"duration": ["1 s", "2 s"]})
    only = {"test": lab.scenario(name="b").name, "rigs": [ODRIVE], "seeds": [9], "set": {"duration": "3 s"}}
    jobs = schedule(lab, ["s0*.yaml", only], ["sim", LOCKSTEP], seeds=[4, 5]).jobs
    a = [(f"a[duration={s} s]", rig) for rig in ("sim", f"{ODRIVE} as lockstep") for s in (1, 2)]
    assert [(job.test, job.rig, job.seed) for job in jobs] == [
        *((*pair, 4) for pair in a),
        ("b with duration=3 s", f"{ODRIVE} as lockstep", 9),
        *((*pair, 5) for pair in a),
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tests": ["lossy-lnk"]}, r":8: tests\[0\] is lossy-lnk, which is neither a file.*Did you mean lossy-link"),
        ({"tests": []}, "tests is invalid; it must have at least 1"),
        ({"tests": ["lossy-link", "lossy-*"]}, r"tests\[1\] gives lossy-link on sim, as tests\[0\] does"),
        ({"tests": [{"test": "lossy-link", "rigs": ["sin"]}]}, r"tests\[0\].rigs\[0\] is sin, which is not a rig"),
        ({"tests": [{"test": "lossy-link", "set": {"rate": "5"}}]}, r"(?s)cannot run on sim.*rate is 5"),
        ({"rigs": ["sim", "sim"]}, r":6: rigs\[1\] is called sim, like rigs\[0\]"),
        ({"rigs": ["gone.rig.yaml"]}, r"(?s):5: rigs\[0\].*no such file"),
        ({"rigs": ["sim", LOCKSTEP], "tests": [{"test": "lossy-link", "rigs": ["sim"]}]}, r"rigs\[1\] has no test"),
        ({"seeds": 3}, "seeds is 3; it must be a list"),
        ({"seeds": [1, 1]}, "has a seed twice"),
        ({"tests": ["pid-sweep"], "seeds": list(range(MAX_TESTS // 2 + 1))}, f"the {MAX_TESTS} runs"),
        ({"budget": 6}, "budget is 6"),
        ({"cooldown": "5 s"}, "Did you mean cool_down"),
        ({"prune": {"after": "old"}}, "prune.after is"),
        ({"name": ".."}, "names a folder"),
    ],
)
def test_a_bad_campaign_is_refused_with_its_line_and_key_and_nothing_is_written(lab, keys, message):
    with pytest.raises(FileError, match=message):
        schedule(lab, **{"tests": ["lossy-link"]} | keys)
    assert not lab.runs.exists()


def test_a_test_cannot_move_its_rig_to_another_port(lab):
    rig = lab.rig(changes={"links.can0.channel": str(lab.folder / "ttyA")})
    with pytest.raises(FileError, match="changes a port or a place"):
        schedule(lab, [{"test": "lossy-link", "set": {"links.can0.channel": str(lab.folder / "ttyB")}}], [rig])


def test_resuming_never_counts_earlier_passes_for_changed_tests(lab):
    scenario = lab.scenario()
    first = schedule(lab, [scenario])
    campaign_run, _ = start_or_resume(first, None, print)
    assert start_or_resume(schedule(lab, [scenario], budget="1 h"), "resume", print)[0].name == campaign_run.name
    with pytest.raises(FileError, match="different --require"):
        start_or_resume(replace(first, options=replace(first.options, require="hardware")), "resume", print)
    scenario.write_text(scenario.read_text().replace("20 rad/s", "30 rad/s"))
    with pytest.raises(FileError, match="files have changed"):
        start_or_resume(schedule(lab, [scenario]), "resume", print)
    record_attempt(campaign_run, 1, "pass")
    record_end(campaign_run)
    with pytest.raises(FileError, match="nothing left to run"):
        start_or_resume(first, "resume", print)


@pytest.mark.parametrize("edited", ["conftest.py", "scenarios/hold.scenario.yaml", "tests/helpers/supply.py"])
def test_the_tests_hash_covers_files_in_any_folder_but_not_runs(lab, monkeypatch, edited):
    for name in ("tests/test_it.py", "plan.json", edited):
        (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / name).touch()
    node = f"{lab.folder}/tests/test_it.py::test_it"
    monkeypatch.setattr("twinrig.campaign.schedule.collect_node_ids", lambda *_: ([node], []))
    scenario = lab.scenario(duration="20 ms")
    before = schedule(lab, ["tests"]).tests_hash
    (lab.run(scenario, "sim", None).path / "policy.py").touch()
    assert schedule(lab, ["tests"]).tests_hash == before
    lab.write(edited, "# edited")
    assert schedule(lab, ["tests"]).tests_hash != before


def test_the_tests_hash_covers_a_test_file_with_any_suffix(lab, monkeypatch):
    path = lab.write("test_it.txt", ">>> 1\n1")
    monkeypatch.setattr("twinrig.campaign.schedule.collect_node_ids", lambda *_: ([f"{path}::test_it.txt"], []))
    before = schedule(lab, [path.name]).tests_hash
    path.write_text(">>> 1\n2")
    assert schedule(lab, [path.name]).tests_hash != before


def test_rigs_that_share_a_port_are_grouped(lab):
    (lab.folder / "alias").symlink_to(lab.write("ttyA", ""))
    ports = {"a": "ttyA", "b": "ttyB", "c": "alias"}
    rigs = [lab.rig(changes={"name": n, "links.can0.channel": str(lab.folder / port)}) for n, port in ports.items()]
    slots = load_rig_slots(load_campaign(write_campaign(lab, ["lossy-link"], rigs)), None)
    assert sorted([slot.name for slot in group] for group in group_by_shared_resources(slots)) == [["a", "c"], ["b"]]
