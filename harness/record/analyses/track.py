"""The result that `twinrig track` writes."""

from twinrig.record.analyses.posterior import DataSource, RecordingInfo
from twinrig.util.stored import Number, Stored, StoredDocument, stored_as


class Alarm(Stored):
    """A period in which no parameter values explain the data."""

    kind: str
    time_s: float  # on the track's time axis, where the recordings follow one another
    recording: str = stored_as("data")
    recording_time_s: float = stored_as("data_time_s")
    signal: str
    statistic: Number  # the largest RMS residual, relative to the alarm threshold
    until_s: float


class CredibleInterval(Stored):
    """A median with its 95% credible interval."""

    low: Number
    median: Number
    high: Number


class TrackedParameter(CredibleInterval):
    """A parameter's estimate at the end of the track."""

    unit: str
    calibrated: CredibleInterval = stored_as("posterior")
    drifted_since_s: float | None = stored_as("left_at_s")  # None unless it ends outside the calibrated interval
    outside_s: float  # the total time outside the calibrated interval


class TrackedSignal(Stored):
    unit: str
    calibration_rms: Number = stored_as("usual_rms")


class TrackedRecording(Stored):
    name: str = stored_as("data")
    from_s: float
    threshold_rms: dict[str, Number] = stored_as("allowed_rms")


class ParameterTrace(Stored):
    low: list[Number]
    median: list[Number]
    high: list[Number]


class TrackTraces(Stored):
    """The estimates over time, decimated for plotting."""

    time_s: list[float]
    statistic: list[Number]  # NaN where too few windows were available
    parameters: dict[str, ParameterTrace]


class RunOutcome(Stored):
    path: str
    verdict: str
    reasons: list[str]


class TrackDocument(StoredDocument):
    KIND = "track"

    name: str
    source: DataSource
    posterior_sha256: str
    form: str
    seed: int
    false_alarm_rate: float = stored_as("false_alarms")  # per run
    window_s: float
    alarms: list[Alarm]
    drifted: list[str]
    parameters: dict[str, TrackedParameter]
    statistic: Number  # the largest RMS residual, relative to the alarm threshold
    extrapolation: Number  # the share of the data outside the calibrated range
    signals: dict[str, TrackedSignal]
    runs: list[TrackedRecording]
    recordings: list[RecordingInfo] = stored_as("data")
    traces: TrackTraces
    run: RunOutcome | None = None  # only with --scenario
