"""Helpers that calibrate and validate as the commands do, but in the test's process."""

import json

from support.lab import SAMPLES
from twinrig.calibration.estimate import calibrate
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.predictor import load_calibrated_twin
from twinrig.calibration.twin_file import load_twin_file
from twinrig.calibration.validation import validate
from twinrig.config.registry import find_file

WHEEL_TWIN = find_file("scenario", "identify").with_name("wheel.twin.yaml")
STORED = SAMPLES / "calibration-1"
# The posterior of emulated-odrive's wheel, fitted to a run of `identify`.
WHEEL_POSTERIOR = STORED / "posterior.json"


def recordings(twin, *data):
    config = load_twin_file(twin)
    return read_recordings(data, config.reading, config.model)


def calibrated(twin, *data, out=None, **options):
    out = out or twin.with_name("posterior.json")
    posterior = calibrate(load_twin_file(twin), recordings(twin, *data), out.parent, **options)
    return load_calibrated_twin(posterior.write(out))


def validated(calibrated_twin, *data):
    return validate(calibrated_twin, read_recordings(data, calibrated_twin.reading, calibrated_twin.model))


def medians(calibrated_twin):
    return {name: estimate.median for name, estimate in calibrated_twin.document.parameters.items()}


def edited_posterior(folder, edit):
    """Write a copy of the sample posterior after `edit` has changed its JSON in place."""
    content = json.loads(WHEEL_POSTERIOR.read_text())
    edit(content)
    (folder / "edited.json").write_text(json.dumps(content))
    return folder / "edited.json"
