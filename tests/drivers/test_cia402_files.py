"""Validation of a CiA 402 axis's rig keys, and of vendors' EDS and DCF files."""

import re

import pytest

from support.lab import profile, shared_data
from twinrig import FileError
from twinrig.drivers.cia402.objects import Obj
from twinrig.loop.axis import Mode
from twinrig.schema.rig import load_rig
from twinrig.util.errors import ConfigError

RIG = "emulated-cia402"
FEEDBACK = {"tpdo1": ["statusword", "position_actual"], "tpdo2": ["velocity_actual"]}


def rig_with(lab, **keys):
    return lab.rig(RIG, {f"axes.wheel.{key}": value for key, value in keys.items()})


def axis_with(lab, **keys):
    return load_rig(rig_with(lab, **keys)).axes["wheel"]


def completed(lab, name):
    """Copy a vendor's file, adding the torque limit and the heartbeat consumer that it lacks."""
    text = shared_data(f"bus/{name}").read_text(errors="replace")
    text += "\n[6072]\nParameterName=Max torque\nObjectType=7\nDataType=6\nAccessType=rw\n"
    if "[1016]" not in text:
        text += "[1016]\nParameterName=Consumer\nObjectType=8\nSubNumber=1\n"
        text += "[1016sub1]\nParameterName=First\nObjectType=7\nDataType=7\nAccessType=rw\n"
    return lab.write(name, text)


@pytest.mark.parametrize(
    ("name", "words"),
    [("technosoft_ipos.eds", "no max_torque.*`none`.*0x1016:1"), ("pilz_prbt.dcf", "has no max_torque")],
)
def test_every_required_object_missing_from_a_vendor_file_is_reported(lab, name, words):
    with pytest.raises(FileError, match=words):
        axis_with(lab, eds=str(shared_data(f"bus/{name}")), watchdog_by="heartbeat")


@pytest.mark.parametrize("name", ["technosoft_ipos.eds", "pilz_prbt.dcf"])
def test_modes_missing_from_a_vendor_file_are_refused(lab, name):
    eds = str(completed(lab, name))
    with pytest.raises(FileError, match="torque mode"):
        lab.prepare(lab.scenario(policy=profile("torque", ("0 s", "0 N*m"))), rig_with(lab, eds=eds))
    with pytest.raises(FileError, match="use_modes has cyclic_position"):
        axis_with(lab, eds=eds, use_modes=["cyclic_position"])


def test_a_dcf_map_is_read_without_rpdos_that_have_unknown_objects(lab):
    text = completed(lab, "pilz_prbt.dcf").read_text().replace("0x60810020", "0x60FE0120")
    axis = axis_with(lab, eds=str(lab.write("outputs.dcf", text)), mapping="keep", node=3)
    expected = [("rpdo1", 0x203), ("tpdo1", 0x183), ("tpdo2", 0x283), ("tpdo3", 0x383)]
    assert [(pdo.name, pdo.can_id) for pdo in axis.layout] == expected
    assert axis.layout[1].keys == [Obj.STATUSWORD, Obj.MODE_DISPLAY]  # its third entry is beyond its count


def test_a_kept_map_that_sends_no_position_is_refused(lab):
    with pytest.raises(FileError, match="eds maps no position_actual"):  # that TPDO is disabled by default
        axis_with(lab, eds=str(shared_data("bus/technosoft_ipos.eds")), mapping="keep")


def test_the_eds_decides_the_modes_and_which_objects_are_mapped(lab):
    text = completed(lab, "technosoft_ipos.eds").read_text()
    eds = lab.write("cyclic.eds", re.sub(r"(?is)(\[6502\].*?DefaultValue=)\w+", r"\g<1>0x180", text, count=1))
    rig = rig_with(lab, eds=str(eds))
    axis = load_rig(rig).axes["wheel"]
    assert axis.modes == {Mode.VELOCITY, Mode.POSITION}
    assert not any(map(axis.maps, (Obj.TARGET_TORQUE, Obj.TORQUE_OFFSET, Obj.CURRENT_ACTUAL)))
    with pytest.raises(FileError, match="torque mode"):
        lab.prepare(lab.scenario(policy=profile("torque", ("0 s", "0 N*m"))), rig)
    assert lab.run(rig=rig).reasons == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"node": 0}, "node"),
        ({"node": 64}, "master_node would be"),
        ({"watchdog": "70 s"}, "watchdog must be from 1 ms"),
        ({"mapping": "keep"}, "mapping is keep"),
        ({"pdos": {"tpdo5": ["statusword"]}}, "is not a PDO"),
        ({"pdos": {"tpdo1": ["statusword"]}}, "pdos maps no position_actual"),
        ({"pdos": {"tpdo1": ["statusword", "position_actual", "velocity_actual"]}}, "has 10 bytes"),
        ({"pdos": {"rpdo1": ["target_torq"]}}, "target_torque"),
        ({"pdos": {"rpdo1": ["0x60FE:1/32"]}}, "cannot use"),
        ({"pdos": FEEDBACK, "use_modes": ["torque"]}, "use_modes has torque"),
        ({"use_modes": ["cyclic_velocity", "vl_velocity"]}, "use_modes has vl_velocity, but cyclic_velocity"),
        ({"pdos": FEEDBACK | {"rpdo1": ["target_position"]}, "use_modes": ["profile_position"]}, "PDO map lacks"),
        ({"use_modes": ["profile_velocity"], "limit_by": "none"}, "profile_acceleration is missing"),
        ({"temperature_object": "hot"}, "must be an index and subindex"),
        ({"rated_torque": "500 N*m"}, "would round to 0"),
        ({"snapshot": ["0x1011:1"]}, "stores or erases"),
        ({"snapshot": ["Following error window"]}, "give the drive's `eds`"),
    ],
)
def test_invalid_keys_are_refused_at_load(lab, keys, words):
    with pytest.raises(FileError, match=re.escape(words)):
        axis_with(lab, **keys)


@pytest.mark.parametrize("text", ["", "not an ini file", "[1000]\nDataType=seven\n", "[FileInfo]\n[DeviceInfo]\n"])
def test_a_file_that_is_not_a_drives_eds_is_refused(lab, text):
    with pytest.raises(FileError, match=r"eds (cannot be read|has no controlword)"):
        axis_with(lab, eds=str(lab.write("bad.eds", text)))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("Quick stop option code", "6", None),
        ("0x607D:1", "-5", None),
        ("Quick stop option cod", None, "Quick stop option code"),
        ("Quick stop option code", "40000", "from -32768 to 32767"),
        ("Quick stop option code", "1.5", "whole number"),
        ("0x1010:1", "1", "stores or erases"),
        ("0x6065", "0x65766173", "signature"),
        ("0x1014", "0x85", "re-address"),
        ("0x6040", "15", "set by the driver"),
        ("0x1600:0", "0", "set by the driver"),
        ("Device type", "1", "read-only"),
        ("0x5FFF", None, "not in the `eds`"),
    ],
)
def test_parameters_are_checked_against_the_eds(lab, name, value, words):
    axis = axis_with(lab, eds=str(completed(lab, "technosoft_ipos.eds")))
    if words is None:
        axis.check_parameter(name, value)
    else:
        with pytest.raises(ConfigError, match=re.escape(words)):
            axis.check_parameter(name, value)
