"""An analysis as evidence: its validated file, or its ledger entry if the file is missing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar, cast

from twinrig.record.analyses.map import MapDocument
from twinrig.record.analyses.posterior import PosteriorDocument, RecordingInfo
from twinrig.record.analyses.track import Alarm, TrackDocument
from twinrig.record.analyses.transfer import TransferDocument
from twinrig.record.analyses.validation import ValidationDocument
from twinrig.release.gate.answer import IMPORTED, SIMULATED
from twinrig.release.gate.document import AnalysisRow
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.util.stored import Stored, stored_as

AnalysisFile: TypeAlias = PosteriorDocument | ValidationDocument | TrackDocument | MapDocument | TransferDocument
MODELS: dict[str, type[AnalysisFile]] = {
    model.KIND: model for model in (PosteriorDocument, ValidationDocument, TrackDocument, MapDocument, TransferDocument)
}


class AnalysisEntry(Stored):
    """The ledger entry of an analysis. Which of the fields it has depends on the kind of analysis."""

    file: str
    name: str | None = None
    source: str = SIMULATED
    created: str = ""
    recordings: list[RecordingInfo] = stored_as("data", [])
    posterior_sha256: str | None = None
    policy_fingerprint: str | None = None
    accepted: bool | None = None
    passed: bool | None = None
    reasons: list[str] = []
    alarms: list[Alarm] = []
    drifted: list[str] = []
    missed: list[str] = []


_Document_co = TypeVar("_Document_co", bound=AnalysisFile | AnalysisEntry, covariant=True)
_File = TypeVar("_File", bound=AnalysisFile)


@dataclass(frozen=True)
class Analysis(Generic[_Document_co]):
    kind: str
    path: str  # relative to the runs folder
    sha256: str
    document: _Document_co
    is_unproven: bool = False  # it claims hardware, but its recordings are not hardware runs in this folder

    @property
    def source(self) -> str:
        return IMPORTED if self.is_unproven else self.document.source

    @property
    def created(self) -> str:
        return self.document.created

    @property
    def recordings(self) -> Sequence[RecordingInfo]:
        document: AnalysisFile | AnalysisEntry = self.document
        return () if isinstance(document, MapDocument | TransferDocument) else document.recordings

    @property
    def policy_fingerprint(self) -> str | None:
        document: AnalysisFile | AnalysisEntry = self.document
        if isinstance(document, MapDocument | TransferDocument | AnalysisEntry):
            return document.policy_fingerprint
        return None

    @property
    def posterior_sha256(self) -> str | None:
        """The hash of the posterior that it uses, or its own hash if it is a posterior."""
        document: AnalysisFile | AnalysisEntry = self.document
        if isinstance(document, PosteriorDocument):
            return self.sha256
        if isinstance(document, MapDocument):
            return document.envelope.posterior_sha256
        return None if isinstance(document, TransferDocument) else document.posterior_sha256

    @property
    def failed(self) -> bool:
        """Whether it is a failed validation, a track with drift or alarms, or a transfer with a missed failure."""
        document: AnalysisFile | AnalysisEntry = self.document
        if isinstance(document, ValidationDocument | AnalysisEntry) and document.passed is False:
            return True
        if isinstance(document, TrackDocument | AnalysisEntry) and (document.drifted or document.alarms):
            return True
        return isinstance(document, TransferDocument | AnalysisEntry) and bool(document.missed)

    def uses(self, run: RunEvidence) -> bool:
        """Whether that run is one of its recordings."""
        return any(
            run.name == recording.name.rpartition("/")[2] or run.recording_sha256 == recording.sha256
            for recording in self.recordings
        )

    def to_stored(self) -> AnalysisRow:
        return AnalysisRow(
            kind=self.kind,
            name=self.document.name,
            path=self.path,
            sha256=self.sha256,
            source=self.source,
            created=self.created,
        )


AnyAnalysis: TypeAlias = Analysis[AnalysisFile | AnalysisEntry]


def files_of(model: type[_File], analyses: Iterable[AnyAnalysis]) -> list[Analysis[_File]]:
    """Select the analyses of one kind whose files are present."""
    return [cast(Analysis[_File], one) for one in analyses if isinstance(one.document, model)]


def results_of(model: type[_File], analyses: Iterable[AnyAnalysis]) -> list[Analysis[_File | AnalysisEntry]]:
    """Select the analyses of one kind, including those of which only the ledger entry remains."""
    return [cast(Analysis[_File | AnalysisEntry], one) for one in analyses if one.kind == model.KIND]
