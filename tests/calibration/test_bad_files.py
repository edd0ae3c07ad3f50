"""Error messages for invalid twin files and damaged posteriors."""

import re

import pytest

from support.calibration import STORED, WHEEL_POSTERIOR, WHEEL_TWIN, edited_posterior
from support.cli import twinrig
from support.lab import EXAMPLES
from twinrig import FileError
from twinrig.calibration.predictor import load_calibrated_twin

TWIN = """version: 1
name: rotor
model: {kind: rigid}
columns: {effort: torque, velocity: speed}
priors:
  inertia: [1e-4 kg*m^2, 1e-3 kg*m^2]
"""


def test_the_shipped_twin_files_pass_lint():
    result = twinrig("lint", WHEEL_TWIN, *EXAMPLES.glob("*.twin.yaml"))
    assert (result.exit_code, result.stdout.count(": ok")) == (0, 3)


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("inertia", "inertai", ":6: priors.inertai is not a parameter of the model. Did you mean inertia"),
        ("1e-4 kg*m^2, 1e-3 kg*m^2", "1 kg, 2 kg", ":6: priors.inertia is 1 kg"),
        ("1e-4 kg*m^2, 1e-3 kg*m^2", "1, 2", ":6: priors.inertia is 1.*unit"),
        ("1e-4", "1e-2", ":6: priors.inertia runs from .* The first must be the lower"),
        ("1e-4", "-1e-4", ":6: priors.inertia reaches a value that .* must be more than 0"),
        ("[1e-4 kg*m^2, 1e-3 kg*m^2]", "1e-4 kg*m^2", r":6: priors.inertia must be \[LOW, HIGH\]"),
        ("inertia: [1e-4 kg*m^2, 1e-3 kg*m^2]", "offset: [0 N*m, 1 N*m]", ":3: model.inertia is missing"),
        ("priors:", "prior:", ":5: prior is not a known key. Did you mean priors"),
        ("kind: rigid", "kind: rigd", ":3: model.kind is rigd.*Did you mean rigid"),
        ("kind: rigid", "kind: ./gone.py:fan", ":3: model.kind names ./gone.py, but there is no file"),
        ("kind: rigid", "motion: straight", ":3: model.motion is straight; it must be rotary or linear"),
        ("kind: rigid", "inertia: 1 kg*m^2", ":6: priors.inertia also has a value under `model`"),
        ("kind: rigid", "gian: 1", ":3: model.gian is not a known key. Did you mean gain"),
        ("kind: rigid", "gain: [1, 2]", ":3: model.gain "),
        ("effort", "efort", ":4: columns.efort is not .*Did you mean effort"),
        ("effort: torque, ", "", ":4: columns needs an input"),
        ("speed", "{column: speed, unit: m/s}", ":4: columns.velocity is in m/s, and a rotary model needs rad/s"),
        ("priors:", "tolerances: {velocity: {rmse: 1 rad}}\npriors:", ":5: tolerances.velocity.rmse is 1 rad"),
        ("priors:", "tolerances: {velocity: {rmse: 0 rad/s}}\npriors:", ":5: tolerances.velocity.rmse.*more than 0"),
        ("priors:", "rivals: {best: {}}\npriors:", ":5: rivals.best has a name that --form already uses"),
        ("priors:", "decode: {rig: gone.rig.yaml}\npriors:", ":5: decode.rig .*no such file"),
        ("priors:", "  end_stops: 1\npriors:", "is not valid YAML"),
    ],
)
def test_lint_names_the_line_and_the_fix(lab, old, new, pattern):
    result = twinrig("lint", lab.write("rotor.twin.yaml", TWIN.replace(old, new)))
    assert result.exit_code == 2
    assert re.search(pattern, result.stdout), result.output


@pytest.mark.parametrize(
    ("edit", "pattern"),
    [
        (lambda c: c.pop("tolerances"), "damaged at tolerances"),
        (lambda c: c["model"].pop("priors"), "damaged at model.priors"),
        (lambda c: c["draws"].pop("inertia"), "lacks .* of inertia"),
        (lambda c: c["draws"]["inertia"].pop(), "more draws of one parameter"),
        (lambda c: c["draws"]["delay"].__setitem__(3, None), "damaged at draws.delay.3"),
        (lambda c: c["draws"]["delay"].__setitem__(3, -1.0), "`draws.delay` outside"),
        (lambda c: c["discrepancy"]["velocity"]["sd"][4].pop(), "`discrepancy.velocity`"),
        (lambda c: c["discrepancy"]["velocity"].update(noise=float("nan")), "damaged at discrepancy.velocity.noise"),
        (lambda c: c["fit"].pop("torque"), "names different signals"),
        (lambda c: c["parameters"].pop("delay"), "of delay"),
        (lambda c: c["horizons_s"].pop("torque"), "names different signals"),
        (lambda c: c["model"].update(kind="./gone.py:fan"), "names ./gone.py, but there is no file"),
        (lambda c: c["model"]["parameters"].update(inertia=1.0), "two different best fits of inertia"),
        (lambda c: c.update(format=2), "is in format 2.*Upgrade twinrig"),
    ],
)
def test_an_edited_posterior_is_refused(tmp_path, edit, pattern):
    with pytest.raises(FileError, match=f"edited.json.*{pattern}"):
        load_calibrated_twin(edited_posterior(tmp_path, edit))


def test_a_file_of_the_wrong_kind_is_identified(lab):
    cut = lab.write("cut.json", WHEEL_POSTERIOR.read_text()[:5000])
    for path, pattern in (
        (cut, "or is cut off"),
        (STORED / "validation.json", "is a validation, and a posterior is needed"),
        (WHEEL_TWIN, "is not a posterior"),
    ):
        with pytest.raises(FileError, match=pattern):
            load_calibrated_twin(path)
    result = twinrig("calibrate", WHEEL_POSTERIOR, "log.csv", "--out", lab.folder / "new.json")
    assert result.exit_code == 2
    assert "is a posterior, and a twin file is needed" in result.output
