"""The limits on an impedance command's stiffness and damping, from a policy, a gateway or the rig."""

import struct

import pytest

from support.lab import on_wheel
from support.roles import GATEWAY, Controller
from twinrig import FileError

MOTEUS = "emulated-moteus"
STIFF = """import twinrig

@twinrig.policy(writes={"kp": "N*m/rad", "kd": "N*m*s/rad"})
def stiff(inputs, outputs, parameters, state, clock):
    outputs.kp, outputs.kd = 1000.0, 50.0
"""


@pytest.mark.parametrize(
    ("keys", "limits"), [({}, [40, 0.4]), ({"limits__kp": "2 N*m/rad", "limits__kd": "0.03 N*m*s/rad"}, [2, 0.03])]
)
def test_a_policys_gains_are_clamped(lab, keys, limits):
    lab.write("stiff.py", STIFF)
    policy = {"kind": "./stiff.py:stiff", "connect": {gain: f"wheel.command.{gain}" for gain in ("kp", "kd")}}
    run = lab.run(lab.scenario(policy=policy, duration="0.01 s"), MOTEUS, changes=on_wheel(**keys))
    assert [run[f"wheel.sent.{gain}"].max() for gain in ("kp", "kd")] == pytest.approx(limits)
    assert run["wheel.clamped"][-1]


@pytest.mark.parametrize(("scale", "is_forwarded"), [(1.0, True), (100.0, False)])
def test_a_gateway_does_not_forward_a_stiffness_beyond_the_limit(lab, scale, is_forwarded):
    changes = GATEWAY | {"links.ecu": {"interface": "fdcanusb"}}
    controller = Controller(lab, changes, MOTEUS, duration="0.05 s")
    command = bytes.fromhex("01000a 0c0620") + struct.pack("<6f", 0, 0, 0, scale, 1, 0.3) + b"\x50" * 2
    controller.write(f"can send 0001 {command.hex()}\n".encode())
    run = controller.live.wait()
    links = {frame["link"] for frame in run.frames.to_pylist() if frame["data"] == command}
    assert links == ({"ecu", "can0"} if is_forwarded else {"ecu"})
    assert any("50 N*m/rad" in reason for reason in run.reasons) != is_forwarded


def test_a_rigs_own_gains_must_be_within_the_limit(lab):
    with pytest.raises(FileError, match=r"is 0\.5, above its limit of 0\.2"):
        lab.prepare(rig=MOTEUS, changes=on_wheel(limits__kp="0.2 N*m/rad"))
