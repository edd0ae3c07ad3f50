"""The result that `twinrig validate` writes."""

import math

from twinrig.record.analyses.posterior import DataSource, PredictionTrace, RecordingInfo, Tolerances
from twinrig.util.stored import Number, Stored, StoredDocument, stored_as


class Whiteness(Stored):
    """A Ljung-Box test of the residuals."""

    autocorrelation: Number  # at a lag of one sample
    independent_samples: Number
    p_value: Number
    is_white: bool


class VelocityRegion(Stored):
    """The residual statistics within one range of the predicted velocity."""

    velocity: list[Number]  # low and high
    share: Number  # of all samples
    rmse: Number
    bias: Number
    coverage: Number
    extrapolating: Number  # the share of its samples outside the calibrated range


class Extrapolation(Stored):
    """The share of samples outside the calibrated range and, if there are any, the ranges that they span."""

    share: Number
    velocity: list[Number] | None = None
    torque: list[Number] | None = None


class SignalResult(Stored):
    """The residual statistics of one signal."""

    unit: str
    horizon_s: float | None  # None for a free-run simulation
    samples: int
    rmse: Number
    p99: Number
    max: Number
    bias: Number
    rmse_with_discrepancy: Number
    coverage: Number  # the share of samples within the 95% prediction band
    band_half_width: Number = stored_as("band")  # the median
    whiteness: Whiteness
    regions: list[VelocityRegion]
    extrapolation: Extrapolation
    free_run_rmse: Number = math.nan


class StepSizeCheck(Stored):
    """The integration error at three step sizes, measured against a much finer step."""

    steps_s: list[float]
    errors: list[Number]
    order: float | None  # the observed order of convergence
    limit: Number
    passed: bool


class ClosedFormCheck(Stored):
    """A comparison of the simulation with an analytical solution."""

    name: str
    relative_error: Number
    limit: float
    passed: bool


class Verification(Stored):
    passed: bool
    step_size: dict[str, StepSizeCheck]
    closed_forms: list[ClosedFormCheck]


class ValidationDocument(StoredDocument):
    KIND = "validation"

    name: str
    source: DataSource
    passed: bool
    reasons: list[str]
    warnings: list[str]
    posterior_sha256: str
    form: str
    tolerances: Tolerances
    signals: dict[str, SignalResult]
    velocity_unit: str
    torque_unit: str
    verification: Verification
    recordings: list[RecordingInfo] = stored_as("data")
    traces: list[PredictionTrace]
