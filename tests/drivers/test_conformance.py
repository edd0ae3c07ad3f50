"""The conformance suite on every shipped driver, and what holds in addition for the rigs with the same wheel."""

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, SERVO_RIGS, profile
from twinrig.sdk.testing import BehaviourSuite

# Some drives send no feedback in a blackout: their polls are dropped too, since those would reset the watchdog.
LONG_FEEDBACK_TIMEOUT = {"axes.wheel.limits.readback_age": "2 s"}


class TestShippedRigs(BehaviourSuite):
    """Their vectors are in `test_vectors.py`, and in the tests of each driver."""

    @pytest.fixture(params=[*EMULATED_RIGS, *SERVO_RIGS])
    def rig_file(self, request):
        return request.param


@pytest.mark.parametrize("rig", EMULATED_RIGS)
def test_the_stop_brakes(lab, rig):
    assert lab.run(rig=rig).result["stop"]["axes"]["wheel"]["took_s"] < 0.6  # coasting would take longer


@pytest.mark.parametrize("rig", EMULATED_RIGS)
def test_the_four_faults_pass_at_their_nominal_levels_and_fail_at_extreme_ones(lab, rig):
    assert lab.run("lossy-link", rig).reasons == []
    extreme_levels = {"faults[1].age": "1 s", "faults[2].skew": "50 %", "faults[3].torque": "0 N*m"}
    for key, level in ({"faults[0].probability": "100 %"} | extreme_levels).items():
        run = lab.run("lossy-link", rig, changes={key: level} | LONG_FEEDBACK_TIMEOUT)
        assert run.verdict == "fail", (key, run.reasons)


@pytest.mark.parametrize("rig", EMULATED_RIGS)
def test_the_rigs_torque_limit_applies_in_velocity_mode(lab, rig):
    step = lab.scenario(policy=profile("velocity", ("0 s", "40 rad/s")), duration="0.3 s")
    live = lab.start(step, rig, changes={"axes.wheel.limits.torque": "0.05 N*m"})
    torques = [live.until(time_s).emulator("motor.torque") for time_s in np.arange(0.02, 0.28, 0.02)]
    assert max(torques) == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize("rig", EMULATED_RIGS)
def test_the_stop_restores_the_torque_limit_after_a_saturation_fault(lab, rig):
    fault = {"kind": "saturation", "torque": "0.02 N*m", "start": "0.5 s"}
    live = lab.start(lab.scenario(faults=[fault]), rig).until(0.9)
    is_limited_by_host = "damiao" in rig or "robstride" in rig
    limit_nm = live.read("wheel.sent.torque_limit") if is_limited_by_host else live.emulator("asked.torque_limit")
    assert limit_nm == pytest.approx(0.02, rel=0.05)
    run = live.wait()
    assert run.result["stop"]["axes"]["wheel"]["took_s"] < 0.3  # it braked with the rig's full torque limit
    limits, enabled = (
        np.array(run.record.signal_table[f"wheel.sent.{name}"].to_pylist()) for name in ("torque_limit", "enabled")
    )
    assert limits[-1 if rig != "emulated-packet" else enabled.nonzero()[0][-1]] == pytest.approx(
        0.4, rel=0.02
    )  # an idle drive with sequences gets 0
