"""A drive's own parameters: `configure:`, `snapshot:`, and a test's reads and writes."""

import pytest

from twinrig import FileError
from twinrig.api import ExpectedVerdict, LiveRun
from twinrig.schema.rig import load_rig

ASCII, MOTEUS, CIA402 = "emulated-odrive-ascii", "emulated-moteus", "emulated-cia402"
# A parameter to configure, and another for a test to write.
NAMES = {
    ASCII: ("axis0.controller.config.vel_gain", "axis0.controller.config.pos_gain"),
    MOTEUS: ("servo.max_current_A", "servo.max_voltage"),
    "emulated-vesc": ("l_in_current_max", "l_watt_max"),
    "emulated-vesc-can": ("l_in_current_max", "l_watt_max"),
    CIA402: ("0x6065", "0x2100:1"),
}
on_each = pytest.mark.parametrize("rig", NAMES)


@pytest.fixture
def readings(monkeypatch):
    """What a drive said of each parameter, the last reading being the one that follows its restoring."""
    found = {}

    def listen(driver, read):
        def read_and_note(self, name):
            value = yield from read(self, name)
            if any(name in names for names in NAMES.values()) or name in self.configure:
                found.setdefault(name, []).append(float(value))
            return value

        def restore_and_read(self, name, value, restore=driver.restore_setting):
            yield from restore(self, name, value)
            if name in found:
                yield from self.read_parameter(name)

        monkeypatch.setattr(driver, "read_parameter", read_and_note)
        monkeypatch.setattr(driver, "restore_setting", restore_and_read)

    for driver in {type(load_rig(rig).axes["wheel"]) for rig in NAMES}:
        listen(driver, driver.read_parameter)
    return found


def start(lab, rig, scenario=None, **keys):
    changes = {f"axes.wheel.{key.replace('__', '.')}": value for key, value in keys.items()}
    session = lab.start(scenario or lab.scenario(duration="3 s"), rig, changes=changes).session
    return LiveRun(session, ExpectedVerdict()), session


def start_configured(lab, rig, scenario=None):
    configured, other = NAMES[rig]
    return start(lab, rig, scenario, configure={configured: "30"}, snapshot=[other], adjustable=[configured, other])


@on_each
@pytest.mark.parametrize("ending", ["pass", "aborted"])
def test_values_are_set_recorded_and_restored(lab, readings, rig, ending):
    configured, other = NAMES[rig]
    live, session = start_configured(lab, rig)
    before = {configured: readings[configured][0], other: float(live.read_parameter(other))}
    assert float(live.read_parameter(configured)) == 30
    for name, value in ((configured, 35), (other, 40), (other, 41)):
        assert before[name] not in (30, value)
        live.write_parameter(name, value)
        assert float(live.read_parameter(name)) == value
    run = live.wait() if ending == "pass" else session.abort("the test failed")
    assert run.verdict == ending
    recorded = run.result["parameters"]["wheel"]
    assert {name: float(value) for name, value in recorded.items()} == {configured: 30, other: before[other]}
    assert {name: values[-1] for name, values in readings.items()} == before
    assert sum("the test set" in note for note in run.result["notes"]) == 3
    assert not any("NOT restored" in note for note in run.result["notes"])


def test_a_blocked_run_restores_what_it_had_configured(lab, readings):
    _, session = start(lab, MOTEUS, configure={"servo.max_current_A": "30", "servo.no_such_thing": "1"})
    run = session.wait()
    assert (run.verdict, "servo.no_such_thing" in run.reasons[0]) == ("blocked", True)
    assert readings == {"servo.max_current_A": [100, 30, 100]}


@pytest.mark.parametrize(
    ("rig", "name", "value"),
    [
        (ASCII, "axis0.config.enable_watchdog", False),
        (ASCII, "axis0.config.watchdog_timeout", 60),
        (ASCII, "axis0.config.watchdog_timeout", 0),
        (MOTEUS, "servo.default_timeout_s", "nan"),
        (MOTEUS, "servo.default_timeout_s", 60),
        (CIA402, "0x1016:1", 0),
    ],
)
def test_a_proved_watchdog_cannot_be_weakened(lab, rig, name, value):
    live, _ = start(lab, rig)
    before = live.read_parameter(name)
    with pytest.raises(ValueError, match=r"cannot be|set by the driver"):
        live.write_parameter(name, value)
    assert live.read_parameter(name) == before


@pytest.mark.parametrize(
    ("rig", "name", "wanted", "own", "restored"),
    [(ASCII, "axis0.config.watchdog_timeout", 0.1, "2 s", 2), (MOTEUS, "servo.default_timeout_s", 0.1, "2 s", 2)],
)
def test_a_slower_watchdog_of_the_drives_own_is_restored(lab, readings, rig, name, wanted, own, restored):
    live, _ = start(lab, rig, configure={name: str(wanted)}, emulator__watchdog=own)
    assert float(live.read_parameter(name)) == wanted
    live.wait()
    assert readings[name][-1] == restored


def test_a_cia402_position_limit_keeps_its_sign_without_an_eds(lab):
    live, _ = start(lab, CIA402, configure={"0x607D:1": "-5000"})
    assert live.wait().result["parameters"]["wheel"] == {"0x607D:1": "-5000"}
    with pytest.raises(FileError, match="read back as unsigned"):
        load_rig(lab.rig(CIA402, {"axes.wheel.configure": {"0x2100": "-5"}}))


def test_access_needs_a_running_run_and_a_known_axis(lab):
    live, _ = start(lab, MOTEUS)
    with pytest.raises(ValueError, match="wheel"):
        live.read_parameter("servo.max_voltage", axis="weel")
    live.wait()
    with pytest.raises(RuntimeError, match="not running"):
        live.read_parameter("servo.max_voltage")
