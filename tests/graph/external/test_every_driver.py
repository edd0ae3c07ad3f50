"""Each driver in the served and gateway roles. The controller replays the frames of a run that twinrig drove."""

from collections import defaultdict

import numpy as np
import pytest

import twinrig
from support.lab import EMULATED_RIGS, cruise
from support.roles import EXTERNAL
from twinrig.loop.io.frames import Flag, Frame, Message, Queue
from twinrig.loop.io.stream import MAX_FRAMES_PER_TICK, Port
from twinrig.loop.program import Program
from twinrig.schema.rig import load_rig

ASCII = "emulated-odrive-ascii"
QUICK = ("emulated-dbc", "emulated-vesc")
RIGS = [pytest.param(rig, marks=() if rig in QUICK else pytest.mark.slow) for rig in EMULATED_RIGS if rig != ASCII]
PERIOD_S = 0.004
# This controller is slow to identify and configure a CANopen node, and gets no feedback meanwhile.
RELAXED_TIMEOUTS = {"emulated-cia402": {"axes.wheel.watchdog": "300 ms", "axes.wheel.limits.readback_age": "1 s"}}
RELAXED_TIMEOUTS["emulated-vesc"] = {"axes.wheel.motor_current": "10 A"}  # on a UART, no limit can be scaled for it
# The controller writes these drives' settings too, so a gateway must allow that.
SETUP_HAZARDS = {
    "cia402": ["configure", "unknown"],
    "moteus": ["configure", "unknown"],
    "vesc": ["configure", "raised_limit"],
}


def as_role(rig, role):
    ((name, link),) = load_rig(rig).document.tree["links"].items()
    gateway = {"axes.wheel.ecu_link": "ecu", "links.ecu": link} if role == "gateway" else {}
    gateway |= {"axes.wheel.gateway_allows": SETUP_HAZARDS.get(rig.split("-")[1], [])} if gateway else {}
    return {"axes.wheel.role": role, **gateway}, "ecu" if gateway else name


def commands_by_tick(lab, rig):
    """Return each tick's command frames, from the first query to the last setpoint, with no watchdog test."""
    scenario = lab.scenario(rate="250 Hz", duration="0.6 s", policy=cruise())
    changes = {"axes.wheel.watchdog_waiver": "only its frames are wanted", **RELAXED_TIMEOUTS.get(rig, {})}
    run = lab.run(scenario, rig, changes=changes)
    assert run.verdict == "pass", run.reasons
    ticks = defaultdict(list)
    for frame in run.frames.to_pylist():
        if frame["direction"] == "command" and frame["rig_time"] <= run["tick.rig_time"][-1]:
            flags = sum(flag for flag in Flag if frame[flag.name.lower()])
            ticks[round(frame["rig_time"] / PERIOD_S)].append(Message(frame["id"], frame["data"], flags))
    return [ticks[tick] for tick in range(min(ticks), max(ticks) + 1)]


def play(live, link, script):
    """Send the script through the link's own framing. Return the run and the data of the frames that came back."""
    ends, program = live.session.graph.rig.ends_of(link), Program(1_000_000)
    far_end = live.session.executor.ports.far_ends[link]()
    port = program.memory(Port, descriptor=far_end.descriptor, framing=ends.host_state)
    leaving, arrived = program.queue(MAX_FRAMES_PER_TICK), program.queue(MAX_FRAMES_PER_TICK)
    program.add("receive", ends.host.receive, memories=[port, arrived])
    program.add("transmit", ends.host.transmit, memories=[port, leaving])
    instance, received = program.build(), []
    for messages in script:
        instance.array(leaving, Queue.dtype)["count"] = 0
        for message in messages:
            instance.request_frame(leaving, message)
        instance.run(1)
        count = int(instance.array(arrived, Queue.dtype)["count"])
        received += [
            Message.from_frame(frame).data
            for frame in instance.array(arrived, Frame.dtype, count, Queue.dtype.itemsize)
        ]
        live.session.advance(until_s=live.session.time_s + PERIOD_S)
    run = live.wait()
    far_end.close()
    return run, received


@pytest.mark.parametrize("role", ["served", "gateway"])
@pytest.mark.parametrize("rig", RIGS)
def test_commands_are_decoded_executed_and_answered(lab, rig, role):
    script, (changes, link) = commands_by_tick(lab, rig), as_role(rig, role)
    checks = [
        {"name": "turns", "finally": "abs(wheel.velocity - 20 rad/s) < 2 rad/s"},
        {"name": "decoded", "finally": "abs(wheel.command.velocity - 20 rad/s) < 0.1 rad/s"},
        {"name": "predicted", "finally": "abs(wheel.twin.velocity - wheel.velocity) < 2 rad/s"},
    ]
    scenario = lab.scenario(rate="250 Hz", duration=f"{len(script) * PERIOD_S:.3f} s", policy=EXTERNAL, checks=checks)
    live = lab.start(scenario, rig, changes=changes | RELAXED_TIMEOUTS.get(rig, {}))
    assert live.session.is_running, live.wait().reasons
    run, received = play(live, link, script)
    assert run.verdict == "pass", run.reasons
    assert run.result["stop"]["confirmed"]
    frames = [frame for frame in run.frames.to_pylist() if frame["link"] != link and frame["time"] >= 0]
    replies = [frame["data"] for frame in frames if frame["direction"] == "feedback"]
    assert len(received) > 100
    assert set(replies[: len(replies) // 4]) <= set(received)
    assert np.mean([frame["axis"] == "wheel" for frame in frames if frame["direction"] == "command"]) > 0.15


@pytest.mark.parametrize("role", ["served", "gateway"])
def test_a_protocol_whose_replies_do_not_identify_their_request_is_refused(lab, role):
    with pytest.raises(twinrig.FileError, match=f"role is {role}, which odrive_ascii does not support"):
        lab.prepare(lab.scenario(policy=EXTERNAL), ASCII, changes=as_role(ASCII, role)[0])
