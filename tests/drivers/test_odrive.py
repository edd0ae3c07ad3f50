"""ODrive-specific behaviour over CANSimple, with firmware 0.5 and 0.6."""

import json
import math
import random
import struct
import time

import pytest

from support.blocks import BlockBench
from support.lab import ODRIVE, on_wheel, profile, shared_data
from twinrig import FileError
from twinrig.drivers.odrive.config import ODriveEmulatorConfig
from twinrig.drivers.odrive.endpoints import read_endpoints
from twinrig.loop.io.frames import Flag, Message
from twinrig.loop.procedure import DeviceError
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.schema.rig import load_rig

OLD, ASCII = "emulated-odrive-0.5", "emulated-odrive-ascii"
on_can = pytest.mark.parametrize("rig", [ODRIVE, OLD])
on_all = pytest.mark.parametrize("rig", [ODRIVE, OLD, ASCII])
GAIN, TIMEOUT = "axis0.controller.config.vel_gain", "axis0.config.watchdog_timeout"
# Made-up endpoint ids, in ODrive's file format.
ENDPOINTS = {
    "vbus_voltage": {"id": 1, "type": "float", "access": "r"},
    "serial_number": {"id": 5, "type": "uint64", "access": "r"},
    TIMEOUT: {"id": 200, "type": "float"},
    "axis0.config.enable_watchdog": {"id": 201, "type": "bool"},
    "axis0.config.can.node_id": {"id": 230, "type": "uint32"},
    "axis0.config.motor.torque_constant": {"id": 280, "type": "float"},
    "axis0.config.motor.direction": {"id": 281, "type": "float"},
    "axis0.config.motor.current_soft_max": {"id": 290, "type": "float"},
    "axis0.controller.config.vel_limit": {"id": 380, "type": "float"},
    GAIN: {"id": 381, "type": "float", "access": "rw"},
    "save_configuration": {"id": 600, "type": "function", "inputs": [], "outputs": []},
}


def refusal(live):
    run = live.wait()
    assert run.verdict == "blocked", run.reasons
    assert not live.emulator("firmware.enabled")
    assert live.emulator("firmware.forbidden_frames") == 0
    return run.reasons[0]


@pytest.fixture
def endpoints(lab):
    return lab.write("e.json", json.dumps({"fw_version": "0.6.10", "hw_version": "4.4.58", "endpoints": ENDPOINTS}))


@pytest.mark.parametrize(
    ("rig", "changes", "words"),
    [
        (ODRIVE, on_wheel(emulator__firmware='"0.5"'), "its firmware is 0.5, not 0.6"),
        (OLD, on_wheel(emulator__firmware='"0.6"'), "firmware 0.6.11"),
        (ASCII, on_wheel(emulator__version="0.6.9"), "firmware 0.6.9"),
        (ODRIVE, on_wheel(emulator__node=5), "but node 5"),
        (OLD, on_wheel(emulator__node=5), "but node 5"),
        (ODRIVE, on_wheel(serial_number="A1", emulator__serial_number="B2"), "0000000000B2"),
        (ASCII, on_wheel(serial_number="A1", emulator__serial_number="B2"), "0000000000B2"),
        *((rig, on_wheel(emulator__calibrated=False), "not calibrated") for rig in (ODRIVE, OLD, ASCII)),
    ],
)
def test_the_wrong_device_is_refused_and_not_changed(lab, rig, changes, words):
    assert words in refusal(lab.start(rig=rig, changes=changes))


@on_can
def test_a_drive_that_sends_heartbeats_but_does_not_reply_is_refused(lab, rig):
    assert "does not respond" in refusal(lab.start(rig=rig, emulator={"deaf": 1}))


@on_can
def test_a_blackout_is_blocked_without_cyclic_feedback(lab, rig):
    fault = {"kind": "packet_loss", "direction": "command", "probability": "100 %", "duration": "0.4 s"}
    live = lab.start(lab.scenario(faults=[fault]), rig, changes=on_wheel(emulator__feedback_period="0 s"))
    assert "unless polled" in refusal(live)


@on_can
@pytest.mark.parametrize("changes", [on_wheel(watchdog="20 ms"), on_wheel(emulator__remote_frames_only=True)], ids=str)
def test_a_short_watchdog_and_remote_frame_polling_work(lab, rig, changes):
    assert lab.run(rig=rig, changes=changes).reasons == []


@on_all
def test_an_old_target_does_not_move_the_shaft(lab, rig):
    hold = lab.scenario(policy=profile("torque", ("0 s", "0 N*m")), duration="0.2 s")

    def set_old_targets(live):
        live.session.instance.run(3)  # until it has booted
        for row, value in {"mode": 2, "velocity": 30, "torque": 0.2, "position": 9}.items():
            live.session.instance[f"wheel:emulator.firmware.{row}"] = value

    live = lab.prepare(hold, rig).start(set_old_targets)
    assert live.wait().reasons == []
    assert live.emulator("motor.true_position") == 0


@on_can
def test_position_is_held_from_feedback_taken_after_arming(lab, rig):
    changes = on_wheel(emulator__position="7 rad", emulator__position_before_arming=False)
    live = lab.start(lab.scenario(policy=profile("position", ("0 s", "0 rad"))), rig, changes=changes).until(0.9)
    assert live.emulator("motor.true_position") == pytest.approx(7, abs=0.01)


def test_a_coasting_shaft_is_seen_while_the_estimates_read_zero(lab):
    live = lab.start(rig=OLD, changes=on_wheel(emulator__velocity="50 rad/s", emulator__inertia="2e-3 kg*m^2"))
    assert "turning" in refusal(live)
    assert live.emulator("firmware.watchdog_trips") == 0  # it was never enabled


def test_firmware_0_5_errors_name_the_failed_component(lab):
    assert "motor: gate driver (0x8)" in refusal(lab.start(rig=OLD, emulator={"injected_fault": 1}))


@pytest.mark.parametrize(("only_remote", "answers"), [(False, 2), (True, 1)])
def test_old_firmware_ignores_an_empty_data_frame_and_takes_the_address_query_as_a_new_id(only_remote, answers):
    axis = load_rig(OLD).axes["wheel"]
    constants = axis.firmware_constants(ODriveEmulatorConfig(remote_frames_only=only_remote))
    emulator = BlockBench(axis.blocks().firmware, constants | {"watchdog_s": math.inf})
    replies = emulator.step(
        {"bus_voltage": 24}, [Message(0x77), Message(0x77, flags=Flag.REMOTE), Message(0x66, flags=Flag.REMOTE)]
    )
    assert [reply.id for reply in replies].count(0x77) == answers
    assert emulator["forbidden_frames"] == 1


@on_can
@pytest.mark.slow
def test_short_foreign_and_random_frames_never_become_readings(rig, monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    axis, noise = load_rig(rig).axes["wheel"], random.Random(1)
    decoder = BlockBench(axis.blocks().decode_feedback, axis.constants())
    for turns in range(1, 300):
        anything = [Message(noise.randrange(96, 128), noise.randbytes(noise.randrange(9))) for _ in range(9)]
        unfit = [Message(0x69, noise.randbytes(noise.randrange(8))), Message(0x89, noise.randbytes(8))]
        unfit.append(Message(0x69, noise.randbytes(8), Flag.EXTENDED))
        decoder.step(messages=[*anything, Message(0x69, struct.pack("<ff", turns, 1)), *unfit])
        assert (decoder["position"], decoder["velocity"]) == (turns * math.tau, math.tau)


@pytest.mark.parametrize("rig", [ODRIVE, ASCII])
def test_parameters_are_configured_read_and_restored(lab, endpoints, rig):
    configure = {"axis0.config.enable_watchdog": "true", TIMEOUT: "0.1", GAIN: "0.25"}
    changes = on_wheel(configure=configure, emulator__watchdog="0 s") | (
        on_wheel(endpoints=str(endpoints)) if rig == ODRIVE else {}
    )
    live = lab.start(rig=rig, changes=changes).until(0.3)
    assert live.emulator("firmware.watchdog_trips") == 1  # the writes enabled the watchdog
    assert float(live.read_parameter(GAIN)) == 0.25
    assert float(live.read_parameter("vbus_voltage")) == pytest.approx(24, abs=0.02)
    assert live.wait().reasons == []
    assert live.emulator("firmware.velocity_limit") == pytest.approx(120)
    assert live.emulator("firmware.forbidden_frames") == 0


@on_all
@pytest.mark.parametrize(("declared", "read_nm"), [(-1, 0.02), (1, -0.02)])
def test_torque_has_the_encoders_sign_when_the_motor_direction_is_reversed(lab, rig, declared, read_nm):
    push = lab.scenario(policy=profile("torque", ("0 s", "0.02 N*m")), duration="0.4 s")
    live = lab.start(push, rig, changes=on_wheel(motor_direction=declared, emulator__motor_direction=-1))
    if rig == ASCII and declared == 1:
        assert "Write `motor_direction: -1`" in refusal(live)
        return
    run = live.wait()
    assert run["wheel.velocity"][-1] > 1
    assert run["wheel.torque"][-1] == pytest.approx(read_nm, rel=0.1)


def test_the_motor_direction_is_checked_by_sdo(lab, endpoints):
    live = lab.start(changes=on_wheel(endpoints=str(endpoints), emulator__motor_direction=-1))
    assert "Write `motor_direction: -1`" in refusal(live)


def test_the_endpoints_of_another_firmware_or_board_are_refused(lab, endpoints):
    live = lab.start(changes=on_wheel(endpoints=str(endpoints), emulator__version="0.6.9"))
    assert "`endpoints` is for 0.6.10" in refusal(live)
    read_endpoints(endpoints).check_device("0.6.10", (4, 4, 58))
    with pytest.raises(DeviceError, match=r"on hardware 5\.4\.58"):
        read_endpoints(endpoints).check_device("0.6.10", (5, 4, 58))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("save_configuration", "1", "a function"),
        ("serial_number", "1", "a uint64"),
        ("axis0.config.can.node_id", "4", "re-address"),
        ("vbus_voltage", "3", "read-only"),
        ("vbus_volts", "3", "Did you mean vbus_voltage"),
        (GAIN, "high", "not a float"),
        ("axis0.config.enable_watchdog", "false", "leaves the motor running"),
        (TIMEOUT, "5", "at most the rig's `watchdog`"),
        ("axis0.config.motor.torque_constant", "0.4", "the rig's `torque_constant`"),
        ("axis0.config.motor.direction", "-1", "the rig's `motor_direction`"),
    ],
)
def test_unsafe_and_mistaken_writes_are_refused_on_loading(lab, endpoints, name, value, words):
    with pytest.raises(FileError, match=words):
        lab.prepare(changes=on_wheel(endpoints=str(endpoints), configure={name: value}))


@pytest.mark.parametrize(
    ("rig", "changes", "words"),
    [
        (ODRIVE, on_wheel(node=63), "broadcast"),
        (ODRIVE, on_wheel(snapshot=["vbus_voltage"]), "flat_endpoints.json"),
        (ODRIVE, on_wheel(endpoints=__file__), "is not a flat_endpoints.json"),
        (OLD, on_wheel(serial_number="A1"), "does not report it"),
        (OLD, on_wheel(snapshot=["vbus_voltage"]), "no access to parameters"),
        (ASCII, on_wheel(firmware='"0.6"'), "Use CAN"),
        (ASCII, on_wheel(configure={"axis0.requested_state": "8"}), "would move the motor"),
        (ASCII, on_wheel(configure={GAIN: "1!se"}), "plain number"),
        (ASCII, on_wheel(configure={"axis0.error": "0"}), "is feedback"),
        (OLD, on_wheel(motor_direction=0), "Give 1 or -1"),
        (ASCII, on_wheel(snapshot=["x!se"]), "Give a path"),
    ],
)
def test_features_that_the_firmware_lacks_are_refused_on_loading(lab, rig, changes, words):
    with pytest.raises(FileError, match=words):
        lab.prepare(rig=rig, changes=changes)


@pytest.mark.realtime
@on_can
def test_python_can_and_the_vendors_dbc_drive_the_emulator(lab, rig):
    import can
    import cantools

    database = cantools.database.load_file(shared_data("bus/odrive-cansimple.dbc"))
    patient = load_rig(lab.rig(rig, on_wheel(emulator__watchdog="0 s")))
    with (
        EmulatorProcess(patient, ["can0"]) as emulation,
        can.Bus(
            interface="slcan",
            channel=emulation.ports["can0"].channel,
            bitrate=1_000_000,
            sleep_after_open=0,
            ignore_config=True,
        ) as bus,
    ):

        def send(name, **signals):
            message = database.get_message_by_name(f"Axis3_{name}")
            bus.send(can.Message(arbitration_id=message.frame_id, data=message.encode(signals), is_extended_id=False))

        def wait_for(name, signal, expected):
            message, deadline_s = database.get_message_by_name(f"Axis3_{name}"), time.monotonic() + 30
            while time.monotonic() < deadline_s:
                frame = bus.recv(0.1)
                if (
                    frame
                    and frame.arbitration_id == message.frame_id
                    and message.decode(frame.data, decode_choices=False)[signal] == expected
                ):
                    return
            pytest.fail(f"{signal} never became {expected}")

        wait_for("Heartbeat", "Axis_State", 1)
        send("Set_Limits", Velocity_Limit=10, Current_Limit=10)
        send("Set_Controller_Mode", Control_Mode=2, Input_Mode=1)
        send("Set_Axis_State", Axis_Requested_State=8)
        send("Set_Input_Vel", Input_Vel=3, Input_Torque_FF=0)
        wait_for("Heartbeat", "Axis_State", 8)
        wait_for("Get_Encoder_Estimates", "Vel_Estimate", pytest.approx(3, abs=0.05))
        assert emulation["wheel", "motor.true_velocity"] == pytest.approx(3 * math.tau, rel=0.1)
        send("Set_Axis_State", Axis_Requested_State=1)
        wait_for("Heartbeat", "Axis_State", 1)
