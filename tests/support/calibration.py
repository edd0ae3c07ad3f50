"""Calibrates and validates as the commands do, in this process."""

import json

from support.lab import SAMPLES
from twinrig.calibration.estimate import calibrate
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.predictor import load_belief
from twinrig.calibration.twin_file import load_specification
from twinrig.calibration.validation import validate
from twinrig.config.registry import find_file
from twinrig.util.documents import write_stored

WHEEL_TWIN = find_file("scenario", "identify").with_name("wheel.twin.yaml")
STORED = SAMPLES / "calibration-1"
# Of the wheel of emulated-odrive, fitted to a run of `identify`.
WHEEL_POSTERIOR = STORED / "posterior.json"


def recordings(twin, *data):
    specification = load_specification(twin)
    return read_recordings(data, specification.reading, specification.model)


def calibrated(twin, *data, out=None, **options):
    out = out or twin.with_name("posterior.json")
    content = calibrate(load_specification(twin), recordings(twin, *data), out.parent, **options)
    return load_belief(write_stored(out, content))


def validated(stored, *data):
    return validate(stored, read_recordings(data, stored.reading, stored.belief.model))


def medians(stored):
    return {name: about["median"] for name, about in stored.content["parameters"].items()}


def edited_posterior(folder, edit):
    content = json.loads(WHEEL_POSTERIOR.read_text())
    edit(content)
    (folder / "edited.json").write_text(json.dumps(content))
    return folder / "edited.json"
