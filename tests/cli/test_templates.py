"""The files that `twinrig init` writes for systemd, GitHub Actions and GitLab CI."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict

import pytest
import typer.main
import yaml
from typer.testing import CliRunner

from support.retries import must_stop
from support.served import NO_WATCHDOG
from twinrig.campaign.results.publish import INDEX_FILE, JUNIT_FILE, PLOTS_FILE, RESULTS_FILE, SUMMARY_FILE
from twinrig.campaign.schema import load_campaign
from twinrig.cli import app

AWKWARD_NAME = 'bänch 100% $HOME it\'s "so"'
RIGS = [f"{AWKWARD_NAME}.rig.yaml", "-second.rig.yaml"]
STOPS = [["stop", "my night.campaign.yaml"]]
GITHUB, GITLAB = ".github/workflows/twinrig-nightly.yml", "ci/twinrig-nightly.gitlab-ci.yml"
SERVICE, TIMER = "ci/twinrig-nightly.service", "ci/twinrig-nightly.timer"


def init(*words):
    return CliRunner().invoke(app, ["init", *map(str, words)])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path):
    """An existing project with its own campaign."""
    (folder := tmp_path / AWKWARD_NAME).mkdir()
    campaign = {"version": 1, "name": "mine", "rigs": RIGS, "tests": ["lossy-link"]}
    (folder / "my night.campaign.yaml").write_text(yaml.safe_dump(campaign, allow_unicode=True), encoding="utf-8")
    return folder


def parsed_options(words):
    """Parse a command line without running it, and return its options."""
    return typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:]).params


def assert_runs_the_campaign(words):
    options = parsed_options(words)
    assert words[:2] == ["nightly", "my night.campaign.yaml"]
    assert (options["arm"], options["require"], options["fresh"], str(options["out"])) == (
        True,
        "hardware",
        True,
        "night",
    )


def unit(path):
    settings = defaultdict(list)
    for key, equals, value in (line.partition("=") for line in path.read_text(encoding="utf-8").splitlines()):
        if equals and not key.startswith("#"):
            assert "%" not in value.replace("%%", "")
            settings[key].append(value.replace("%%", "%"))
    return settings


def unit_words(line):
    assert "$" not in line.replace("$$", "")
    return shlex.split(line.removeprefix("-").replace("$$", "$"))


def in_shell(script, folder, exit_code=0):
    """Run a script with a fake `twinrig` on its PATH. Return its exit code, and the arguments of each call."""
    (tools := folder.parent / "tools").mkdir(exist_ok=True)
    (calls := tools / "calls").write_text("")
    (tools / "twinrig").write_text(f'#!/bin/sh\nprintf "%s\\t" "$@" >>"$CALLS"\necho >>"$CALLS"\nexit {exit_code}\n')
    (tools / "twinrig").chmod(0o755)
    names = {"PATH": f"{tools}:{os.environ['PATH']}", "CALLS": str(calls), "HOME": "/home/a b"}
    names |= {"GITHUB_REPOSITORY": "lab/arm", "CI_PROJECT_PATH": "lab/arm", "GITHUB_STEP_SUMMARY": str(tools / "page")}
    code = subprocess.run(["sh", "-ec", script], cwd=folder, env=names).returncode
    return code, [line.split("\t")[:-1] for line in calls.read_text(encoding="utf-8").splitlines()]


def test_plain_init_writes_a_campaign_and_names_the_templates(tmp_path):
    done = init(tmp_path)
    assert done.exit_code == 0 and all(name in done.stdout for name in ("--template", "systemd", "github", "gitlab"))
    keys = load_campaign(tmp_path / "nightly.campaign.yaml").keys
    named = {one.rig for one in keys.rigs} | {one.test for one in keys.tests}
    assert named | {"hold.py", "nightly.campaign.yaml"} == set(contents(tmp_path))


def test_plain_init_keeps_and_reports_an_existing_campaign(tmp_path):
    (mine := tmp_path / "nightly.campaign.yaml").write_text("mine")
    done = init(tmp_path)
    assert (done.exit_code, mine.read_text(), (tmp_path / "hold.py").exists()) == (0, "mine", True)
    assert f"kept {mine}" in done.stdout


@pytest.mark.parametrize(
    ("template", "files"), [("systemd", [SERVICE, TIMER]), ("github", [GITHUB]), ("gitlab", [GITLAB])]
)
def test_a_template_is_added_to_a_project_and_overwrites_nothing(project, template, files):
    (project / ".gitlab-ci.yml").write_text("mine")
    before = contents(project)
    done = init(project, "--template", template, "--json")
    assert json.loads(done.stdout)["written"] == [str(project / name) for name in files]
    assert before.items() < contents(project).items()
    (project / files[-1]).write_text("edited")
    before, done = contents(project), init(project, "--template", template)
    assert (done.exit_code, contents(project)) == (2, before) and f"{project / files[-1]}: " in done.stderr


def test_in_an_empty_folder_a_template_comes_with_a_project(tmp_path):
    done = init(tmp_path / "new", "--template", "gitlab")
    assert {"hold.py", "nightly.campaign.yaml", GITLAB} < set(contents(tmp_path / "new"))
    assert yaml.safe_load((tmp_path / "new/.gitlab-ci.yml").read_text()) == {"include": GITLAB}
    assert "delete `as`" in done.stdout


def test_what_cannot_be_quoted_or_read_is_refused_with_nothing_written(tmp_path, project):
    done = init(tmp_path / "two\nlines", "--template", "systemd")
    assert (done.exit_code, (tmp_path / "two\nlines").exists()) == (2, False) and "cannot be quoted" in done.stderr
    (project / "my night.campaign.yaml").write_text("version: 1\nname: mine\n")
    assert (init(project, "--template", "github").exit_code, len(contents(project))) == (2, 1)


def test_the_service_has_real_time_limits_and_stops_every_rig(project, monkeypatch):
    monkeypatch.setenv("TWINRIG_STATE", str(project / "state"))
    monkeypatch.setenv("LG_COORDINATOR", "rack:1")
    init(project, "--template", "systemd")
    service, timer = unit(project / SERVICE), unit(project / TIMER)
    wanted = {"KillMode": "mixed", "LimitRTPRIO": "90", "LimitMEMLOCK": "infinity", "WorkingDirectory": str(project)}
    assert {key: service[key][0] for key in wanted} == wanted and timer["Persistent"] == ["false"]
    variables = {word for line in service["Environment"] for word in shlex.split(line)}
    assert {f"TWINRIG_STATE={project / 'state'}", f"PATH={os.environ['PATH']}", "LG_COORDINATOR=rack:1"} <= variables
    (program, *start), *after = map(unit_words, service["ExecStart"] + service["ExecStopPost"])
    assert os.access(program, os.X_OK) and [words[1:] for words in after[:1]] == STOPS
    assert [line.startswith("-") for line in service["ExecStopPost"]] == [False, True]
    assert [unit_words(line)[1:] for line in service["ExecStop"]] == STOPS
    assert all(parsed_options(words[1:]) for words in after)
    assert_runs_the_campaign(start)


def test_the_service_deletes_the_previous_results_before_it_starts(project):
    init(project, "--template", "systemd")
    (project / "night").mkdir()
    for name in (RESULTS_FILE, JUNIT_FILE, SUMMARY_FILE, INDEX_FILE, PLOTS_FILE, "trends.html", "mine.txt"):
        (project / "night" / name).touch()
    subprocess.run(unit_words(*unit(project / SERVICE)["ExecStartPre"]), cwd=project, check=True)
    assert list(contents(project / "night")) == ["mine.txt"]


@pytest.mark.realtime
def test_stopping_a_campaign_stops_its_rigs_despite_a_missing_rig_and_a_bad_key(lab, serve):
    served = serve(changes=NO_WATCHDOG)
    process = served.spawn("twinrig", "run", lab.scenario(duration="100 s", rate="100 Hz"))
    _, processes = served.wait_until_turning()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # as systemd kills the processes of a crashed campaign
        for pid in (process.pid, processes["engine"]):
            os.kill(pid, number)
    process.wait()
    assert served["firmware.enabled"]
    keys = {"rigs": ["deleted.rig.yaml", {"rig": served.rig.name}], "budget": "a mistake"}
    done = lab.command("stop", lab.write("my.campaign.yaml", json.dumps(keys)))
    with must_stop():
        assert not served["firmware.enabled"]
    assert done.returncode == 5
    assert "deleted.rig.yaml: STOP NOT CONFIRMED" in done.stdout and f"{served.rig}: wheel: stopped" in done.stdout


@pytest.mark.parametrize(("rigs", "code"), [(["sim"], 0), ([], 2), ([{"as": "sim"}], 2)])
def test_a_campaign_counts_as_stopped_only_if_its_rigs_can_be_read(lab, rigs, code):
    campaign = lab.write("my.campaign.yaml", json.dumps({"rigs": rigs}))
    done = CliRunner().invoke(app, ["stop", str(campaign), "--json"])
    assert (done.exit_code, json.loads(done.stdout).get("confirmed", False)) == (code, code == 0)


@pytest.mark.parametrize("name", ["énv 50%", AWKWARD_NAME, "ends in \\"])
def test_systemd_accepts_the_units(tmp_path, monkeypatch, name):
    if not shutil.which("systemd-analyze"):
        pytest.skip("there is no systemd-analyze on PATH")
    (folder := tmp_path / name).mkdir()
    (folder / "twinrig").touch(0o755)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    assert init(folder, "--template", "systemd").exit_code == 0
    assert str(folder / "twinrig") in unit_words(unit(folder / SERVICE)["ExecStart"][0])[:2]
    shutil.copytree(folder / "ci", tmp_path / "ci")
    done = subprocess.run(["systemd-analyze", "verify", SERVICE, TIMER], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "twinrig" not in done.stdout + done.stderr, done


def test_the_workflow_uses_the_bench_exclusively_and_always_stops_it(project):
    init(project, "--template", "github")
    workflow = yaml.safe_load((project / GITHUB).read_text(encoding="utf-8"))
    assert set(workflow[True]) == {"schedule", "workflow_dispatch"}  # to PyYAML, `on` is true
    assert workflow["concurrency"] == {"group": "twinrig-bench", "cancel-in-progress": False}
    _, run, stop, trends, summary, upload = workflow["jobs"]["nightly"]["steps"]
    assert {step["if"] for step in (stop, summary, upload)} == {"always()"} and upload["with"]["path"] == "night/"
    code, (start,) = in_shell(run["run"], project, 4)
    assert code == 4 and "/home/a b/twinrig-runs/lab/arm" in start
    assert in_shell(stop["run"], project, 5) == (5, STOPS)
    code, (trends_call,) = in_shell(trends["run"], project, 1)
    assert (code, in_shell(trends["run"], project, 2)[0]) == (0, 1) and parsed_options(trends_call)
    (project / "night").mkdir()
    (project / "night/summary.md").write_text("all well")
    assert (in_shell(summary["run"], project)[0], (project.parent / "tools/page").read_text()) == (0, "all well")
    assert_runs_the_campaign(start)


def test_the_gitlab_job_uses_the_bench_exclusively_and_always_stops_it(project):
    init(project, "--template", "gitlab")
    (job,) = yaml.safe_load((project / GITLAB).read_text(encoding="utf-8")).values()
    assert [rule["if"] for rule in job["rules"]] == [f'$CI_PIPELINE_SOURCE == "{s}"' for s in ("schedule", "web")]
    assert (job["resource_group"], job["interruptible"]) == ("twinrig-bench", False)
    assert job["artifacts"] == {"when": "always", "paths": ["night/"], "reports": {"junit": "night/junit.xml"}}
    code, (*stops, trends_call) = in_shell(*job["after_script"], project, 5)
    assert (code, stops) == (5, STOPS) and parsed_options(trends_call)
    code, (start,) = in_shell(*job["script"], project, 4)
    assert code == 4
    assert_runs_the_campaign(start)
