"""The emulator against the `canopen` package as master, in real time over SLCAN on a pseudo-terminal."""

import math
from contextlib import contextmanager

import canopen
import pytest
from canopen.objectdictionary import ODRecord, ODVariable, datatypes
from canopen.profiles.p402 import BaseNode402

from support.retries import must_stop
from support.waiting import wait_for
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.schema.rig import load_rig, rig_from
from twinrig.tools.stop import stop_rig

pytestmark = pytest.mark.realtime
U8, U16, U32, I32 = datatypes.UNSIGNED8, datatypes.UNSIGNED16, datatypes.UNSIGNED32, datatypes.INTEGER32
I16 = datatypes.INTEGER16
VARIABLES = {0x1008: datatypes.VISIBLE_STRING, 0x6040: U16, 0x6041: U16, 0x603F: U16, 0x6502: U32, 0x2345: U8}
VARIABLES |= {0x6060: datatypes.INTEGER8, 0x6061: datatypes.INTEGER8, 0x60FF: I32, 0x606C: I32, 0x6064: I32}
VARIABLES |= {0x607A: I32, 0x6081: U32, 0x6083: U32, 0x6084: U32, 0x6087: U32, 0x6071: I16, 0x6077: I16}
VARIABLES |= {0x6042: I16, 0x6044: I16, 0x100C: U16, 0x100D: U8, 0x1017: U16, 0x6007: I16}
COUNTS_PER_S = 52152  # 20 rad/s


def dictionary():
    def variable(index, subindex, data_type):
        entry = ODVariable(f"{index:x}.{subindex}", index, subindex)
        entry.data_type = data_type
        return entry

    objects = canopen.ObjectDictionary()
    for index, data_type in VARIABLES.items():
        objects.add_object(variable(index, 0, data_type))
    for first, types in (
        (0x1400, [U8, U32, U8]),
        (0x1800, [U8, U32, U8]),
        (0x1600, [U8] + [U32] * 8),
        (0x1A00, [U8] + [U32] * 8),
    ):
        for index in range(first, first + 4):
            record = ODRecord(f"{index:x}", index)
            for subindex, data_type in enumerate(types):
                record.add_member(variable(index, subindex, data_type))
            objects.add_object(record)
    return objects


@pytest.fixture
def emulation(lab):
    modes = ["velocity", "profile_position", "profile_velocity", "profile_torque", "vl_velocity"]
    rig = lab.rig("emulated-cia402", {"axes.wheel.emulator.supported_modes": modes})
    with EmulatorProcess(load_rig(rig), ["can0"]) as served:
        yield served


@contextmanager
def master(emulation):
    with canopen.Network() as network:
        network.NOTIFIER_CYCLE = 0.05
        network.connect(interface="slcan", channel=emulation.ports["can0"].channel, bitrate=1000000, sleep_after_open=0)
        node = network.add_node(BaseNode402(1, dictionary()))
        node.sdo.RESPONSE_TIMEOUT = node.TIMEOUT_SWITCH_STATE_SINGLE = node.TIMEOUT_SWITCH_OP_MODE = 5
        node.TIMEOUT_SWITCH_STATE_FINAL = 10
        node.nmt.wait_for_heartbeat()
        yield network, node


def spin_by_sdo(node, emulation):
    node.op_mode = "CYCLIC SYNCHRONOUS VELOCITY"
    node.state = "OPERATION ENABLED"
    node.sdo[0x60FF].raw = COUNTS_PER_S
    wait_for(lambda: abs(emulation["wheel", "motor.true_velocity"] - 20) < 1, "the motor turns", 10)


def remap(pdo, *indices):
    pdo.read()
    pdo.clear()
    for index in indices:
        pdo.add_variable(index)
    pdo.trans_type, pdo.enabled = 1, True
    pdo.save()


def test_the_canopen_package_enables_moves_and_resets_the_emulator(emulation):
    with master(emulation) as (network, node):
        assert node.sdo[0x1008].raw == "twinrig emulator"
        with pytest.raises(canopen.SdoAbortedError, match="0x06020000"):
            node.sdo[0x2345].read()
        assert node.state == "SWITCH ON DISABLED"
        spin_by_sdo(node, emulation)
        assert node.op_mode == "CYCLIC SYNCHRONOUS VELOCITY"

        remap(node.rpdo[2], 0x60FF)
        remap(node.tpdo[2], 0x606C, 0x6064)
        node.nmt.state = "OPERATIONAL"
        node.rpdo[2][0x60FF].raw = -COUNTS_PER_S
        node.rpdo[2].transmit()
        assert node.sdo[0x60FF].raw == COUNTS_PER_S  # the RPDO applies at the next SYNC

        def reports_its_speed():
            network.sync.transmit()
            return abs(node.tpdo[2][0x606C].raw / COUNTS_PER_S + 1) < 0.05

        wait_for(reports_its_speed, "the drive reports the commanded speed", 10)

        emulation["wheel", "injected_fault"] = 1
        wait_for(lambda: node.state == "FAULT", "the drive faults", 10)
        assert [(error.code, error.register) for error in node.emcy.active] == [(0x2310, 0x03)]
        emulation["wheel", "injected_fault"] = 0
        node.reset_from_fault()
        assert node.state == "OPERATION ENABLED"
        assert node.emcy.active == []


def test_the_canopen_package_runs_the_profile_and_velocity_modes(emulation):
    def reaches(signal, value, tolerance):
        wait_for(lambda: abs(emulation["wheel", f"motor.{signal}"] - value) < tolerance, f"{signal} is {value}", 10)

    with master(emulation) as (_, node):
        node.sdo[0x6081].raw = COUNTS_PER_S
        node.sdo[0x6083].raw = node.sdo[0x6084].raw = 20 * COUNTS_PER_S
        node.op_mode, node.state = "PROFILED POSITION", "OPERATION ENABLED"
        node.sdo[0x607A].raw = 16384
        assert not node.statusword & 0x1000 and abs(node.sdo[0x6064].raw) < 50  # a target alone starts no move
        for word, turns in ((0x1F, 1), (0x5F, 2)):  # absolute, and then relative
            node.controlword = word
            wait_for(lambda: node.statusword & 0x1000, "the set-point is acknowledged", 10)
            node.controlword = 0x0F
            wait_for(lambda: node.statusword & 0x1400 == 0x0400, "the target is reached", 10)
            reaches("true_position", turns * math.tau, 0.1)

        node.op_mode, node.sdo[0x60FF].raw = "PROFILED VELOCITY", COUNTS_PER_S
        reaches("true_velocity", 20, 1)
        node.controlword = 0x10F  # halt
        reaches("true_velocity", 0, 1)

        for index in (0x6048, 0x6049):
            node.sdo.download(index, 1, (4000).to_bytes(4, "little"))
        node.op_mode, node.sdo[0x6042].raw, node.controlword = "VELOCITY", -200, 0x7F
        wait_for(lambda: abs(node.sdo[0x6044].raw + 200) < 10, "the drive reports -200 rpm", 10)
        reaches("true_velocity", -200 * math.tau / 60, 1)

        node.sdo[0x6087].raw, node.sdo[0x6071].raw = 1000, 30
        node.op_mode, node.controlword = "PROFILED TORQUE", 0x0F
        reaches("torque", 0.015, 0.002)
    assert stop_rig(rig_from(emulation.rig_document())).confirmed
    with must_stop():
        assert not emulation["wheel", "firmware.enabled"]


def test_the_canopen_package_guards_the_emulator(emulation):
    with master(emulation) as (network, node):
        node.sdo[0x1017].raw, node.sdo[0x6007].raw = 0, 1
        node.sdo[0x100C].raw, node.sdo[0x100D].raw = 50, 10
        spin_by_sdo(node, emulation)
        replies = []
        network.subscribe(0x701, lambda _id, data, _time: replies.append(data[0]))
        node.nmt.start_node_guarding(0.05)
        wait_for(lambda: len(replies) > 14, "the drive replies for longer than its life time", 10)
        assert (replies[:4], node.state) == ([0x7F, 0xFF, 0x7F, 0xFF], "OPERATION ENABLED")
        node.nmt.stop_node_guarding()
        with must_stop():
            wait_for(lambda: node.state == "FAULT", "the life time ends", 10)
        assert [error.code for error in node.emcy.active] == [0x8130]


@pytest.mark.parametrize("left_with", ["the factory map", "another map and a pending RPDO", "a stopped node"])
def test_twinrig_stop_stops_a_drive_that_another_master_left_running(emulation, left_with):
    with master(emulation) as (_, node):
        spin_by_sdo(node, emulation)
        if "RPDO" in left_with:
            remap(node.rpdo[1], 0x60FF, 0x6040)
            remap(node.tpdo[1], 0x6064, 0x606C)
        node.nmt.state = "STOPPED" if "stopped" in left_with else "OPERATIONAL"
        if "RPDO" in left_with:
            node.rpdo[1][0x60FF].raw, node.rpdo[1][0x6040].raw = COUNTS_PER_S, 0x0F
            node.rpdo[1].transmit()
        state = "STOPPED" if "stopped" in left_with else "OPERATIONAL"
        wait_for(lambda: node.nmt.wait_for_heartbeat() == state, f"the node is {state}", 10)
    assert emulation["wheel", "firmware.enabled"]
    report = stop_rig(rig_from(emulation.rig_document()))
    assert report.confirmed, report
    with must_stop():
        assert not emulation["wheel", "firmware.enabled"]
        assert abs(emulation["wheel", "motor.true_velocity"]) < 1
