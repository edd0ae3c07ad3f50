"""The result that `twinrig suggest --json` prints."""

from twinrig.record.analyses.posterior import DataSource
from twinrig.util.stored import Number, Stored, StoredDocument, stored_as


class RankedExcitation(Stored):
    """An excitation with its expected information gain, and the share of each limit that it uses."""

    title: str = stored_as("manoeuvre")
    gain_bits: Number
    velocity_share: Number
    torque_share: Number
    position_share: float | None = None  # only for an axis with position limits


class RejectedExcitation(Stored):
    title: str = stored_as("manoeuvre")
    reason: str  # completes "ruled out ..."


class ExpectedPrecision(Stored):
    """A parameter's standard deviation now, and as expected after the best excitation."""

    unit: str
    sd: Number
    expected_sd: Number
    narrowing: Number  # the ratio of the two


class SuggestionDocument(StoredDocument):
    KIND = "suggestion"

    name: str
    source: DataSource
    posterior_sha256: str
    rig: str
    axis: str
    duration_s: float
    ranking: list[RankedExcitation]
    ruled_out: list[RejectedExcitation]
    parameters: dict[str, ExpectedPrecision]
    notes: list[str]
    path: str  # of the scenario file that was written
