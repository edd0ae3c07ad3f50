"""`twinrig stop` with nothing compiled runs the same blocks in Python."""

import numpy as np
import pytest

from support.lab import EMULATED_RIGS
from twinrig.bench import standby, stop
from twinrig.bench.blocks.stopping import Outcome
from twinrig.files.link import OpenPort
from twinrig.files.rig import load_rig
from twinrig.loop import cache
from twinrig.loop.layout import STEP
from twinrig.loop.machine import Memory
from twinrig.loop.ports import PORT


def stop_frames(lab, rig, interpreted):
    """A second machine stops a drive that a run has left turning, while the run's emulator answers it."""
    live = lab.start(lab.scenario(duration="9 s"), rig).until(0.5)
    session, loaded = live.session, live.session.assembly.rig
    ((name, link),) = session.assembly.parts.links.items()
    host = session.machine.view(link.port, PORT)
    port = OpenPort(int(host["descriptor"]), "emulated", lambda: None)
    steps = session.machine.view(
        Memory(int(session.machine.header["steps"]), 0), STEP, len(session.machine.blueprint.step_labels)
    )
    phases = steps["phases"].copy()
    for step, label in zip(steps, session.machine.blueprint.step_labels, strict=True):
        step["phases"] *= ":emulator" in label
    machine, _ = standby.build_standby(loaded, ["wheel"], {name: port}, interpreted=interpreted)
    machine.header["realtime"] = 0
    while not machine["wheel:outcome"]:
        machine.run(1)
        session.machine.run(round(machine.period_s / session.period_s))
    steps["phases"] = phases
    assert (machine["wheel:outcome"], live.emulator("firmware.enabled")) == (Outcome.CONFIRMED, 0)
    return machine.frames.take()


@pytest.mark.parametrize("rig", EMULATED_RIGS)
def test_python_sends_the_same_frames_as_compiled_code(lab, rig):
    compiled, interpreted = (stop_frames(lab, rig, flag) for flag in (False, True))
    assert len(compiled) > 20
    for field in ("time_ns", "id", "length", "role", "direction"):
        assert np.array_equal(compiled[field], interpreted[field]), field
    assert [one["data"][: one["length"]].tobytes() for one in compiled] == [
        one["data"][: one["length"]].tobytes() for one in interpreted
    ]


@pytest.mark.realtime
@pytest.mark.parametrize("rig", EMULATED_RIGS[:1] + EMULATED_RIGS[4:6])
def test_a_stop_with_an_empty_cache_compiles_nothing(serve, monkeypatch, tmp_path, rig):
    bench = serve(rig)
    monkeypatch.setenv("TWINRIG_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(cache, "_compile_all", lambda *_: pytest.fail("it compiled"))
    report = stop.stop_rig(load_rig(bench.rig), clear_errors=True)
    assert (report.confirmed, report.notes) == (True, ["wheel has no error now"])


@pytest.mark.realtime
def test_a_stop_does_not_raise_an_idle_drives_limits(serve):
    bench = serve(changes={"axes.wheel.emulator.velocity_limit": "2 rad/s", "axes.wheel.emulator.current_limit": "1 A"})
    assert stop.stop_rig(load_rig(bench.rig)).confirmed
    assert (bench["firmware.velocity_limit"], bench["firmware.torque_limit"]) == pytest.approx((2, 0.04))
