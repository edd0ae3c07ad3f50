"""Verification of effects: confirmed, contradicted and unknown outcomes, and retries."""

import numpy as np
import pytest

from support.authority import STOP, pilot
from support.lab import profile
from twinrig.ledger.store import Ledger
from twinrig.runner.options import Options, prepare
from twinrig.util.errors import FileError

SIM = {"rig": "sim", "form": "sim"}
HALT = profile("velocity", ("0 s", "20 rad/s"), ("0.498 s", "20 rad/s"), ("0.5 s", "0 rad/s"))
# Shorter than the drive's watchdog, so that only the verification can notice.
LOSS = {"kind": "packet_loss", "direction": "command", "probability": "100 %", "start": "0.5 s", "duration": "80 ms"}
RETRIED = STOP | {"within": "70 ms", "idempotent": True, "retries": 2, "stops": "wheel"}


def outcomes(run):
    return [(effect["attempt"], effect["outcome"]) for effect in run.result["effects"]]


def test_a_stop_that_arrives_is_confirmed(lab):
    run = lab.run(pilot(lab, policy=HALT, effects=[RETRIED]))
    assert (run.verdict, outcomes(run)) == ("pass", [(1, "confirmed")])
    (effect,) = run.result["effects"]
    assert effect["outcome_at_s"] == run["time"][(run["time"] > 0.5) & (np.abs(run["wheel.velocity"]) <= 1)][0]
    assert effect["allowed"]["granted"]


def test_a_lost_stop_ends_as_unknown_is_retried_and_withdraws_authority(lab):
    rig = lab.rig(changes={"actions.alert": {"emulate": "nothing"}})
    run = lab.run(pilot(lab, policy=HALT, effects=[RETRIED], faults=[LOSS]), rig)
    assert outcomes(run) == [(1, "unknown"), (2, "confirmed")]
    assert run.result["authority"]["withdrawals"] == [
        {"event": "unknown_outcome", "time_s": 0.57, "level": "withdrawn", "alerted": True}
    ]
    assert np.array_equal(run["authority.granted"] == 0, run["time"] >= 0.57)
    assert run.result["effects"][1]["allowed"]["in_control"] == "stop"
    assert run.verdict == "fail"
    with Ledger(lab.runs / "ledger.sqlite") as ledger:
        assert [entry.body["outcome"] for entry in ledger.entries("outcome")] == ["unknown", "confirmed"]
        assert [entry.body["event"] for entry in ledger.entries("withdrawal")] == ["unknown_outcome"]


def test_an_unknown_outcome_passes_only_if_expected(lab):
    keys = {"policy": HALT, "effects": [RETRIED | {"expect": "unknown"}], "faults": [LOSS]}
    assert lab.run(lab.scenario(**keys), **SIM).verdict == "pass"
    assert lab.run(lab.scenario(**keys | {"faults": []}), **SIM).reason_codes == ["effect_not_confirmed"]
    assert lab.run(pilot(lab, authority={"expect": ["unknown_outcome"]}, **keys), **SIM).verdict == "pass"


def test_a_retry_repeats_the_stop_after_the_policy_has_resumed(lab):
    blip = profile("velocity", *HALT["points"], ("0.502 s", "20 rad/s"))
    run = lab.run(lab.scenario(policy=blip, effects=[RETRIED | {"within": "100 ms"}]), **SIM)
    assert outcomes(run) == [(1, "unknown"), (2, "confirmed")]
    at_rest = run["time"] == run.result["effects"][1]["outcome_at_s"]
    assert run["wheel.velocity"][at_rest] <= 1
    assert run["wheel.command.velocity"][run["time"] > 0.51].min() == 20


@pytest.mark.parametrize(("keys", "attempts"), [({}, 1), ({"idempotent": True, "retries": 2, "stops": "wheel"}, 3)])
def test_only_an_idempotent_action_is_retried_and_only_up_to_the_limit(lab, keys, attempts):
    impossible = STOP | {"postcondition": "wheel.position < 0 rad", "within": "50 ms"} | keys
    run = lab.run(lab.scenario(policy=HALT, effects=[impossible]), **SIM)
    assert (run.verdict, outcomes(run)) == ("fail", [(n + 1, "unknown") for n in range(attempts)])


def test_a_contradicted_action_is_not_retried_and_fails(lab):
    effect = RETRIED | {"contradiction": "wheel.torque < -0.1 N*m"}
    run = lab.run(lab.scenario(policy=HALT, effects=[effect]), **SIM)
    assert (run.verdict, outcomes(run)) == ("fail", [(1, "contradicted")])


def test_a_sensor_fault_on_the_policy_does_not_affect_verification(lab):
    bias = {"kind": "bias", "signal": "velocity", "offset": "-20 rad/s"}
    effect = STOP | {"when": "time >= 0.3 s", "within": "100 ms"}
    run = lab.run(lab.scenario(policy=HALT, effects=[effect], faults=[bias]), **SIM)
    assert np.abs(run["wheel.seen.velocity"][(run["time"] > 0.3) & (run["time"] < 0.4)]).max() < 1
    assert outcomes(run) == [(1, "unknown")]


@pytest.mark.parametrize("postcondition", ["abs(wheel.velocity) <= 1 rad/s", "abs(world.speed) <= 0.1 m/s"])
def test_feedback_from_before_the_action_never_confirms_it(lab, postcondition):
    effect = {"name": "stop", "when": "time >= 0.21 s", "postcondition": postcondition, "within": "20 ms"}
    still = profile("velocity", ("0 s", "0 rad/s"))
    live = lab.start(lab.scenario(policy=still, world={"kind": "shared_crossing"}, effects=[effect])).until(0.2)
    live.override("muted", 1)
    live.until(0.235).override("muted", 0)
    assert outcomes(live.wait()) == [(1, "unknown")]


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"when": "time > 2 s"}, "invalid"),
        ({"when": "time > 2 s", "optional": True}, "pass"),
        ({"when": "time > 0.99 s"}, "invalid"),
    ],
)
def test_an_unverified_effect_does_not_pass_unless_optional(lab, keys, verdict):
    assert lab.run(lab.scenario(effects=[STOP | {"within": "1 s"} | keys]), **SIM).verdict == verdict


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"postcondition": "wheel.seen.velocity < 1 rad/s"}, "is not feedback"),
        ({"postcondition": "wheel.twin.velocity < 1 rad/s"}, "is not feedback"),
        ({"postcondition": "time > 1 s"}, "is not feedback"),
        ({"postcondition": None}, "postcondition is missing"),
        ({"idempotent": False}, "safe to repeat"),
        ({"stops": None}, "nothing would act on a retry"),
        ({"stops": "weel"}, "Did you mean wheel"),
        ({"when": "wheel.velocty > 1 rad/s"}, r"effects\[0\].when names wheel.velocty"),
    ],
)
def test_an_effect_that_cannot_be_verified_is_refused(lab, keys, expected):
    with pytest.raises(FileError, match=expected):
        prepare(lab.scenario(effects=[RETRIED | keys]), Options())
