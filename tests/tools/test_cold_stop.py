"""With an empty compile cache, `twinrig stop` runs the same blocks in Python."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, cruise, on_wheel
from twinrig.graph.axis.stop_sequence import StopOutcome
from twinrig.graph.emulation.wiring import emulator_row
from twinrig.loop.instance import Memory
from twinrig.loop.io.stream import Port
from twinrig.loop.jit import cache
from twinrig.loop.layout import Step
from twinrig.runner.executors import standby
from twinrig.schema.rig import load_rig
from twinrig.sdk.link import OpenPort
from twinrig.tools import stop


def stop_frames(lab, rig, interpreted):
    """Stop a turning drive from a second instance, against the run's emulator. Return the frames of the stop."""
    live = lab.start(lab.scenario(duration="9 s"), rig).until(0.5)
    session, loaded = live.session, live.session.graph.rig
    ((name, link),) = session.graph.parts.links.items()
    host = session.instance.array(link.port, Port.dtype)
    port = OpenPort(int(host["descriptor"]), "emulated", lambda: None)
    steps = session.instance.array(
        Memory(session.instance.header.steps, 0), Step, len(session.instance.compiled.step_labels)
    )
    phases = steps["phases"].copy()
    for step, label in zip(steps, session.instance.compiled.step_labels, strict=True):
        step["phases"] *= ":emulator" in label
    instance, _ = standby.build_standby(loaded, ["wheel"], {name: port}, interpreted=interpreted)
    instance.header.realtime = 0
    while not instance["wheel:outcome"]:
        instance.run(1)
        session.instance.run(round(instance.period_s / session.period_s))
    steps["phases"] = phases
    assert (instance["wheel:outcome"], live.emulator("firmware.enabled")) == (StopOutcome.CONFIRMED, 0)
    return instance.frames.take()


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
@pytest.mark.parametrize(
    ("rig", "state"), list(zip(EMULATED_RIGS[:1] + EMULATED_RIGS[4:6], ["empty", "corrupt", "unwritable"], strict=True))
)
def test_a_stop_with_no_usable_cache_compiles_nothing(serve, monkeypatch, tmp_path, rig, state):
    bench, folder = serve(rig), tmp_path / "cache"
    if state == "corrupt":
        shutil.copytree(cache.cache_folder(), folder, copy_function=lambda _, copy: Path(copy).write_bytes(b"\x80"))
    elif state == "unwritable":
        folder.write_text("a file, where a folder should be")
    monkeypatch.setenv("TWINRIG_CACHE", str(folder))
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(cache, "_compile_all", lambda *_: pytest.fail("it compiled"))
    report = stop.stop_rig(load_rig(bench.rig), clear_errors=True)
    assert (report.confirmed, report.notes) == (True, ["wheel has no error now"])


@pytest.mark.realtime
def test_a_stop_does_not_raise_an_idle_drives_limits(serve):
    bench = serve(changes={"axes.wheel.emulator.velocity_limit": "2 rad/s", "axes.wheel.emulator.current_limit": "1 A"})
    assert stop.stop_rig(load_rig(bench.rig)).confirmed
    assert (bench["firmware.velocity_limit"], bench["firmware.torque_limit"]) == pytest.approx((2, 0.04))


@pytest.mark.realtime
def test_a_stop_that_fails_in_python_is_compiled(serve, monkeypatch):
    bench = serve()
    monkeypatch.setattr(stop, "is_compiled", lambda _: False)
    monkeypatch.setattr("twinrig.loop.jit.interpreter._entries", ())
    report = stop.stop_rig(load_rig(bench.rig))
    assert (report.confirmed, "had to wait for the compiler" in report.notes[0]) == (True, True)


def test_a_stop_coasts_if_the_drive_brakes_harder_than_the_rig_allows(lab):
    live = lab.start(lab.scenario(policy=cruise("55 rad/s")), changes=on_wheel(emulator__inertia="1e-3 kg*m^2")).until(
        0.99
    )
    live.session.instance["wheel:keeps_limits"] = 1
    live.session.instance[emulator_row("wheel", "firmware.torque_limit")] = 1.6
    assert live.wait().result["stop"]["axes"]["wheel"]["braking_abandoned"] == "torque"
