"""The Feetech driver: a servo with no watchdog, the traps of its protocol, and the vendor's client as a check."""

import math
import struct

import pytest
import scservo_sdk as sdk

from support.blocks import BlockBench, FramingBench
from support.retries import must_stop
from support.servos import (
    FEETECH,
    LAST_RESORT,
    MemorySerial,
    firmware_of,
    on_joint,
    ramp,
    read,
    reply,
    scenario,
    until_success,
    values_read,
    write,
    writes_of,
)
from twinrig.drivers.feetech.framing import DEVICE, HOST
from twinrig.drivers.servo_bus.frames import UNPAIRED, Kind, id_of
from twinrig.loop.axis import Activity, State
from twinrig.loop.io.frames import Message
from twinrig.schema.rig import load_rig
from twinrig.sdk.testing import BehaviourSuite, Vector, check_vector
from twinrig.tools.stop import stop_rig
from twinrig.util.errors import FileError

RAD = math.tau / 4096
VELOCITY = on_joint(mode="velocity") | LAST_RESORT
BOTH_MODES = pytest.mark.parametrize(
    ("changes", "policy"), [({}, ramp()), (VELOCITY, ramp("velocity", "-2 rad/s"))], ids=["position", "velocity"]
)


@pytest.mark.slow
class TestVelocityMode(BehaviourSuite):
    @pytest.fixture
    def rig_file(self, lab):
        return lab.rig(FEETECH, VELOCITY)

    def test_a_watchdog_trip_under_a_fault_is_a_result_and_stays_latched(self, drive):
        """The suite expects the shaft to halt in a blackout. With no watchdog it turns on, until the run stops it."""
        blackout = {"kind": "packet_loss", "direction": "command", "probability": "100 %", "start": "0.5 s"}
        live = drive.start(1.5, {"limits.readback_age": "3 s"}, faults=[blackout]).until(1.4)
        assert live.emulator("motor.true_velocity") == pytest.approx(drive.speed, rel=0.05)
        run = live.wait()
        assert (run.result["events"], run.result["stop"]["confirmed"]) == ([], True)
        assert not live.emulator("firmware.enabled")


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        (on_joint(watchdog_waiver="null"), "watchdog_waiver"),
        (on_joint(watchdog_waiver="null", watchdog="100 ms"), "has no watchdog"),
        (on_joint(mode="velocity"), "last_resort"),
        (on_joint(configure={"phase": 13}), "not set for a run"),
        (on_joint(configure={"acceleration": 0}), "Give 254"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsafe_rig_is_refused_before_a_port_opens(lab, changes, advice):
    with pytest.raises(FileError, match=advice):
        load_rig(lab.rig(FEETECH, changes))


def test_a_stop_without_set_up_writes_no_speed_which_a_servo_in_velocity_mode_would_follow():
    axis = load_rig(FEETECH).axes["joint"]
    encoder = BlockBench(axis.blocks().encode, {"poll_every": 1, **axis.constants()}, axis.blocks().tables)
    sent = encoder.step({"activity": Activity.BRAKE, "drive_state": State.ENABLED, "keeps_limits": 1})
    assert [len(frame.data) for frame in sent if frame.id >> 16 == Kind.WRITE] == [3]  # its id, and a position


@BOTH_MODES
def test_a_run_locks_the_eeprom_first_and_restores_what_it_changed(lab, changes, policy):
    run = lab.run(
        scenario(lab, policy=policy), FEETECH, changes=changes | on_joint(emulator__table={"torque_limit": "700"})
    )
    assert run.reasons == []
    assert next(item for item in writes_of(run) if item != (40, 0)) == (55, 1)
    assert {address for address, _ in writes_of(run)} <= {40, 41, 42, 46, 48, 55}
    assert (values_read(run, 48, 2), values_read(run, 41, 1)[-2:]) == ([700, 0, 700], [254, 0])


@BOTH_MODES
@pytest.mark.parametrize("fault", [{"kind": "delay", "delay": "60 ms"}, {"kind": "reordering", "probability": "50 %"}])
def test_no_late_goal_switches_the_servo_on_after_the_stop(lab, changes, policy, fault):
    late = scenario(lab, policy=policy, faults=[fault | {"direction": "command"}])
    live = lab.start(late, FEETECH, changes=changes | on_joint(limits__readback_age="1 s"))
    run = live.wait()
    assert [item for item in writes_of(run) if item[0] in (40, 42, 46)][-1] == (40, 0)
    assert (run.result["stop"]["confirmed"], live.emulator("firmware.enabled")) == (True, 0)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        (on_joint(emulator__settings="factory", node=4), "`node`"),
        (on_joint(emulator__table={"operating_mode": "1"}), "save 0 at its address 33"),
        (on_joint(emulator__table={"phase": "8"}), "address 18"),
        (on_joint(emulator__table={"max_torque_limit": "500"}), "address 16"),
        (on_joint(emulator__table={"max_position_limit": "3000"}), "`limits.position`"),
        (on_joint(emulator__table={"return_delay": "250"}), "raise `return_delay`"),
        (on_joint(emulator__table={"model_number": "1284"}), "STS3215"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_setting_is_refused_with_its_fix(lab, changes, advice):
    live = lab.start(scenario(lab), FEETECH, changes=changes)
    run = live.wait()
    assert (run.verdict, advice in " ".join(run.reasons)) == ("blocked", True), run.reasons
    assert set(writes_of(run)) <= {(40, 0)}


def test_a_servo_as_shipped_runs_in_position_mode(lab):
    assert lab.run(scenario(lab), FEETECH, changes=on_joint(emulator__settings="factory")).reasons == []


def test_a_tiny_speed_limit_is_not_sent_as_no_limit(lab):
    run = lab.run(scenario(lab, duration="0.1 s"), FEETECH, changes=on_joint(limits__velocity="0.001 rad/s"))
    goals = {value for address, value in writes_of(run) if address == 42}
    assert {value >> 32 for value in goals - {2048}} == {1}  # while arming, the goal is its position, with no speed


def test_a_negative_speed_is_a_sign_and_a_magnitude_and_the_position_counts_turns(lab):
    backward = scenario(lab, policy=ramp("velocity", "-3 rad/s", "0.2 s"), duration="3 s")
    live = lab.start(backward, FEETECH, changes=VELOCITY).until(2.9)
    assert live.read("joint.position") == pytest.approx(live.emulator("motor.true_position"), abs=0.05)
    assert live.read("joint.position") < -8
    assert (46, 0x8000 | round(3 / RAD)) in writes_of(live.wait())


def test_the_emulator_counts_frames_that_would_save_and_a_goal_switches_it_on():
    servo = firmware_of(FEETECH)
    instructions = [Message(id_of(Kind.INSTRUCTION, code), b"\1") for code in (0x06, 0x0A, 0x0B)]
    servo.step(messages=[*instructions, write(18, [12]), write(85, [1]), write(55, [0]), write(40, [128])])
    assert (servo["forbidden_frames"], servo["enabled"]) == (7, 0)
    servo.step(messages=[write(42, [0, 8])])
    assert servo["enabled"]


@pytest.fixture
def client():
    port = sdk.PortHandler("none")
    port.ser = MemorySerial()
    return sdk.sms_sts(port)


def sent_by(client):
    return client.portHandler.ser.take(client.portHandler)


def status_packet(client, data, error=0):
    """Return a reply that the client has sealed. It has the layout of a request."""
    assert client.txPacket([0, 0, 1, len(data) + 2, error, *data, 0]) == sdk.COMM_SUCCESS
    return sent_by(client)


@pytest.mark.parametrize("value", [0, 1024, -1, -32767, -300])
def test_packets_are_the_same_as_the_clients_in_both_directions(client, value):
    data, host, device = struct.pack("<H", client.scs_toscs(value, 15)), FramingBench(HOST), FramingBench(DEVICE)
    writing, reading = sdk.GroupSyncWrite(client, 46, 2), sdk.GroupSyncRead(client, 40, 31)
    for node in (1, 252):
        writing.addParam(node, list(data))
        reading.addParam(node)
    writes, reads = [write(46, data), write(46, data, 252)], [read(40, 31), read(40, 31, 252, turn=1)]
    for group, frames in ((writing, writes), (reading, reads)):
        group.txPacket()
        packet = sent_by(client)
        assert host.transmit(*frames) == packet
        assert (device.receive(packet), host.receive(packet)) == (frames, [])  # its echo is not a reply
    packet = status_packet(client, data)
    assert device.transmit(reply(58, data)) == packet
    assert host.receive(packet) == [reply(UNPAIRED, data)]
    client.portHandler.ser.unread = packet
    assert client.ReadSpeed(1) == (value, sdk.COMM_SUCCESS, 0)


def test_the_clients_moves_are_decoded(lab, client):
    client.SyncWritePosEx(1, 1024, 500, 50)
    client.groupSyncWrite.txPacket()
    check_vector(FEETECH, Vector("ftservo", {"sent.position": -math.pi / 2, "sent.enabled": 1}, [sent_by(client)]))
    client.WriteSpec(1, -300, 50)
    check_vector(lab.rig(FEETECH, VELOCITY), Vector("ftservo", {"sent.velocity": -300 * RAD}, [sent_by(client)]))


def test_feedback_is_decoded_despite_an_error_bit_but_not_without_its_request(client):
    client.readTx(1, 40, 31)
    request, table = sent_by(client), bytearray(71)
    struct.pack_into("<HHHBB5xH", table, 56, 1024, client.scs_toscs(-300, 15), client.scs_toscs(-250, 10), 74, 41, 100)
    overloaded = status_packet(client, table[40:], 0x20)
    signals = {"position": -math.pi / 2, "velocity": -300 * RAD, "bus_voltage": 7.4, "temperature": 41}
    signals |= {"abs_duty": 0.25, "abs_current": 0.65, "state": State.IDLE, "error": 0x20}
    check_vector(FEETECH, Vector("ftservo", signals, [request], [status_packet(client, b"") + overloaded]))
    check_vector(FEETECH, Vector("ftservo", {"state": State.UNKNOWN}, [], [overloaded]))


@pytest.mark.realtime
def test_the_client_drives_the_emulator_and_twinrig_stops_what_it_left_powered(serve):
    bench = serve(FEETECH)
    client = sdk.sms_sts(sdk.PortHandler(bench.channel))

    def succeeds(call, *arguments):
        return until_success(lambda: call(1, *arguments), lambda result: result[-2:] == (sdk.COMM_SUCCESS, 0))[0]

    assert client.portHandler.openPort()
    try:
        assert (succeeds(client.ping), succeeds(client.ReadPos)) == (777, 2048)
        succeeds(client.WritePosEx, 2300, 1000, 50)
        until_success(lambda: succeeds(client.ReadPos), lambda count: abs(count - 2300) < 8)
        client.SyncWritePosEx(1, 1536, 1000, 50)
        assert client.groupSyncWrite.txPacket() == sdk.COMM_SUCCESS
        group = sdk.GroupSyncRead(client, 56, 2)
        group.addParam(1)
        until_success(group.txRxPacket, lambda result: not result and abs(group.getData(1, 56, 2) - 1536) < 8)
    finally:
        client.portHandler.closePort()
    assert (bench["firmware.enabled"], bench["motor.true_position"]) == (1, pytest.approx(-math.pi / 4, abs=0.02))
    assert stop_rig(load_rig(bench.rig)).confirmed
    with must_stop():
        assert not bench["firmware.enabled"]
