"""Selects the runs and analyses that count for one release, and records why each of the others is excluded."""

import re
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from twinrig.record.analyses.map import MapDocument
from twinrig.record.collection import CollectedTest
from twinrig.release.gate.analysis_evidence import Analysis, AnyAnalysis, files_of
from twinrig.release.gate.answer import EMULATED, HARDWARE, SIMULATED, hash_matches, short_hash
from twinrig.release.gate.document import Exclusion
from twinrig.release.gate.inventory import Inventory
from twinrig.release.gate.posteriors import UNNAMED_AXIS, axes_measured, choose_posteriors, sampled_posteriors
from twinrig.release.gate.run_evidence import RunEvidence, parse_time
from twinrig.schema.manifest import Grant, ManifestConfig

_TIME_FORMAT = "%Y-%m-%d %H:%M UTC"
_CLOCK_TOLERANCE = timedelta(minutes=5)  # between the bench's computer and this one


class _Reason(NamedTuple):
    """A reason to exclude a run or an analysis."""

    text: str
    expired: bool = False
    by_label: bool = False


@dataclass
class EvidenceSet:
    config: ManifestConfig
    inventory: Inventory
    now: datetime
    posteriors: dict[str, str | None] = field(default_factory=dict)  # the hash for each axis
    runs: list[RunEvidence] = field(default_factory=list)  # oldest first
    analyses: list[AnyAnalysis] = field(default_factory=list)  # oldest first
    excluded: list[Exclusion] = field(default_factory=list)

    @classmethod
    def select(cls, config: ManifestConfig, inventory: Inventory, now: datetime) -> "EvidenceSet":
        evidence = cls(config, inventory, now, choose_posteriors(config, inventory))
        for run in inventory.runs:
            if run.source == HARDWARE and run.served_drives and not evidence.is_build_only:
                run.summary.source = EMULATED
            plant = run.record.plan.plant if run.record else None
            if run.source == HARDWARE and plant and plant.real_joints:  # whatever its devices claim
                run.summary.source = SIMULATED
        evidence._select_analyses()
        evidence._select_runs()
        return evidence

    @property
    def grant(self) -> Grant:
        return self.config.authority or Grant()

    @property
    def is_build_only(self) -> bool:
        """Whether only a controller's build is released, in which case its drives may be emulated."""
        return self.config.profile == "requirements" and not (self.config.asset_id or self.config.policy_fingerprint)

    @property
    def window_from(self) -> datetime | None:
        """The time before which evidence has expired."""
        window_s = self.config.evidence_window or self.grant.valid_for
        return self.now - timedelta(seconds=window_s) if window_s else None

    @property
    def driven(self) -> list[RunEvidence]:
        """The runs in which the policy or build under release was in control."""
        return [run for run in self.runs if not self._is_only_shadowed(run)]

    @property
    def shadows(self) -> list[RunEvidence]:
        return [run for run in self.runs if self.is_released_policy(run.shadowed_policy)]

    @property
    def pilots(self) -> list[RunEvidence]:
        return [run for run in self.driven if run.stage == "pilot"]

    @property
    def maps(self) -> list[Analysis[MapDocument]]:
        return files_of(MapDocument, self.analyses)

    @property
    def newest_map(self) -> Analysis[MapDocument] | None:
        return next(reversed(self.maps), None)

    @cached_property
    def collected_tests(self) -> list[CollectedTest]:
        """The tests that pytest collected for the build, each as it was last collected."""
        tests = [test for one in self.inventory.collections if one.build == self.config.build for test in one.tests]
        return list({(one.kind, one.name): one for one in sorted(tests, key=lambda one: one.collected_ns)}.values())

    def is_released_policy(self, fingerprint: str | None) -> bool:
        return hash_matches(self.config.policy_fingerprint, fingerprint)

    def is_of_the_asset(self, run: RunEvidence) -> bool:
        return not any(self._asset_exclusions(run))

    def analyses_of(self, axis: str) -> list[AnyAnalysis]:
        """Return that axis's posterior and the analyses that use it, oldest first."""
        return [one for one in self.analyses if hash_matches(self.posteriors[axis], one.posterior_sha256)]

    def exclusion_hint(self, kind: str, paths: Container[str] | None = None) -> str:
        """Return a suffix for a message that no evidence of this kind exists, if some (of `paths`) was excluded."""
        reasons = [one.reason for one in self.excluded if one.kind == kind and (paths is None or one.path in paths)]
        return f" ({len(reasons)} excluded; the newest because {reasons[-1]})" if reasons else ""

    def mismatched_devices(self, run: RunEvidence) -> list[str]:
        """Describe each of the run's drives whose serial number differs from the one in the manifest."""
        return [
            f"{axis} has the serial number {found}, not {self.grant.devices[axis]}"
            for axis, found in self._serial_numbers(run).items()
            if found and found.lower() != self.grant.devices[axis].lower()
        ]

    def _serial_numbers(self, run: RunEvidence) -> dict[str, str | None]:
        devices = run.identities.devices
        return {axis: devices[axis].serial_number for axis in self.grant.devices if axis in devices}

    def _is_only_shadowed(self, run: RunEvidence) -> bool:
        was_in_control = self.is_released_policy(run.identities.policy_fingerprint)
        return self.is_released_policy(run.shadowed_policy) and not was_in_control

    def _select_analyses(self) -> None:
        for analysis in self.inventory.analyses:
            if reason := next(self._analysis_exclusions(analysis), None):
                self._exclude(analysis.kind, analysis.path, analysis.source, reason, analysis.failed)
            else:
                self.analyses.append(analysis)

    def _select_runs(self) -> None:
        originals: dict[Hashable, str] = {}
        for run in self.inventory.runs:
            reason = next(self._run_exclusions(run), None)
            # The outcome is in the key, so that a run with a failure is never taken for a copy of one without.
            outcome = (run.verdict, bool(run.integrity_errors), bool(run.failures))
            key = (run.summary.started, run.scenario, run.summary.seed, outcome)
            if not reason and run.started and key in originals:
                reason = _Reason(f"it is a copy of {originals[key]}")
            if reason:
                self._exclude("run", run.path or run.name, run.source, reason, bool(run.failures))
            else:
                originals[key] = run.path or run.name
                self.runs.append(run)

    def _exclude(self, kind: str, path: str, source: str, reason: _Reason, failed: bool) -> None:
        self.excluded.append(
            Exclusion(
                kind=kind,
                path=path,
                source=source,
                reason=reason.text,
                failed=failed,
                expired=reason.expired,
                by_label=reason.by_label,
            )
        )

    def _analysis_exclusions(self, analysis: AnyAnalysis) -> Iterator[_Reason]:
        if self.config.profile == "requirements":
            yield _Reason("the profile `requirements` uses only runs")
        is_of_a_policy = analysis.kind in ("map", "transfer")
        if is_of_a_policy:
            yield from self._policy_exclusions(analysis.policy_fingerprint)
        if isinstance(analysis.document, MapDocument):
            for posterior in sampled_posteriors(analysis.document).values():
                yield from self._twin_exclusions(analysis, posterior)
        elif analysis.posterior_sha256 or not is_of_a_policy:
            yield from self._twin_exclusions(analysis, analysis.posterior_sha256)
        yield from self._recording_exclusions(analysis)
        yield from self._time_exclusions(parse_time(analysis.created), "it was made", may_be_future=True)
        if analysis.kind == "validation":
            # A new validation on an old recording says nothing about the equipment's present state.
            newest = max(filter(None, (parse_time(one.date) for one in analysis.recordings)), default=None)
            yield from self._time_exclusions(newest, "its data was recorded", may_be_future=True)

    def _twin_exclusions(self, analysis: AnyAnalysis, twin: str | None) -> Iterator[_Reason]:
        measured = axes_measured(self.inventory, analysis)
        axis = next((axis for axis, chosen in self.posteriors.items() if hash_matches(chosen, twin)), None)
        if axis is None:
            chosen = " or ".join(short_hash(chosen) for chosen in self.posteriors.values() if chosen)
            of_axes = f", from the data of {' and '.join(sorted(measured))}" if measured else ""
            yield _Reason(
                f"it uses another posterior ({short_hash(twin)}{of_axes}{f', not {chosen}' if chosen else ''})"
            )
        elif analysis.kind in ("validation", "track") and measured:
            fitted = [axes_measured(self.inventory, one) for one in self.inventory.analyses if one.sha256 == twin]
            own = (fitted[0] if fitted else set()) or {axis}
            if measured != own and own != {UNNAMED_AXIS}:
                yield _Reason(f"its data is from {' and '.join(sorted(measured))}, but its posterior is for {min(own)}")

    def _recording_exclusions(self, analysis: AnyAnalysis) -> Iterator[_Reason]:
        """Check the asset and the source of the runs that an analysis used, since it names no asset itself."""
        for run in filter(analysis.uses, self.inventory.runs):
            if self.config.asset_id and run.asset not in (None, self.config.asset_id):
                yield _Reason(f"its data, {run.name}, is from the asset {run.asset}, not {self.config.asset_id}")
            for mismatch in self.mismatched_devices(run):
                yield _Reason(f"its data, {run.name}, is from another asset: {mismatch}")
            if analysis.document.source == HARDWARE != run.source:
                yield _Reason(f"it claims hardware, but its data, {run.name}, is {run.source}")

    def _run_exclusions(self, run: RunEvidence) -> Iterator[_Reason]:
        if run.integrity_errors and not run.identities.model_fields_set:
            return  # nothing shows that it belongs to another release
        if run.is_of_a_sweep:
            yield _Reason("it is a level of a sweep")
        is_transfer, fingerprint = self.config.profile == "transfer", run.identities.policy_fingerprint
        if is_transfer and not self.is_released_policy(fingerprint) and not self._is_only_shadowed(run):
            for analysis in (analysis for analysis in self.analyses if analysis.uses(run)):
                yield _Reason(f"it did not run the released policy, and is used only as data for {analysis.path}")
        # A build is identified by its label, so its failure counts even if the test changed the policy's parameters.
        must_match_policy = is_transfer or (self.config.policy_fingerprint and not run.failures)
        if must_match_policy and not self._is_only_shadowed(run):
            yield from self._policy_exclusions(fingerprint)
        yield from self._build_exclusions(run)
        yield from self._asset_exclusions(run)
        if is_transfer and not _failed_regardless_of_twin(run):
            for axis, twin in run.identities.twins.items():
                chosen = self.posteriors.get(axis) or self.posteriors.get(UNNAMED_AXIS)
                if chosen and twin.posterior and not hash_matches(chosen, twin.posterior):
                    hashes = f"{short_hash(twin.posterior)} for {axis}, not {short_hash(chosen)}"
                    yield _Reason(f"it uses another posterior ({hashes})")
        yield from self._time_exclusions(run.started, "it started", may_be_future=not run.passed)

    def _policy_exclusions(self, fingerprint: str | None) -> Iterator[_Reason]:
        if not (wanted := self.config.policy_fingerprint):
            yield _Reason("the manifest names no policy_fingerprint")
        elif not hash_matches(wanted, fingerprint):
            yield _Reason(f"it tested another policy ({short_hash(fingerprint)}, not {short_hash(wanted)})")

    def _build_exclusions(self, run: RunEvidence) -> Iterator[_Reason]:
        wanted, build = self.config.build, run.summary.labels.get("build")
        is_transfer = self.config.profile == "transfer"
        if not wanted and not is_transfer:
            yield _Reason("the manifest names no build")
        elif wanted and build and build != wanted:
            if run.failures and self._is_among_build_tests(run):
                return
            if _parts_of(build) != _parts_of(wanted):
                yield _Reason(f"it tested the build {build}, not {wanted}", by_label=self._is_during_build_tests(run))
            elif not run.failures:
                yield _Reason(f"its label `build` is spelt {build}, not {wanted}")
        elif wanted and not build and not (is_transfer and run.failures):
            yield _Reason("it has no label `build`", by_label=True)

    def _is_during_build_tests(self, run: RunEvidence) -> bool:
        """Whether the run began after the first run of the build, so that its other label may be a mistake."""
        return bool(run.started and self._first_of_build and run.started >= self._first_of_build)

    def _is_among_build_tests(self, run: RunEvidence) -> bool:
        """Whether it came between two runs of the build on its rig, and differs from one only in its label."""

        def tested_in(one: RunEvidence) -> tuple[object, ...]:
            return (
                one.version,
                one.source,
                one.identities.policy_fingerprint,
                one.identities.devices,
                one.identities.git,
            )

        of_build = (one for one in self.inventory.runs if one.summary.labels.get("build") == self.config.build)
        own = [one for one in of_build if one.summary.rig == run.summary.rig]
        is_between = bool(own) and own[0].summary.started < run.summary.started < own[-1].summary.started
        return is_between and bool(run.version) and tested_in(run) in map(tested_in, own)

    @cached_property
    def _first_of_build(self) -> datetime | None:
        own = (run.started for run in self.inventory.runs if run.summary.labels.get("build") == self.config.build)
        return min(filter(None, own), default=None)

    def _asset_exclusions(self, run: RunEvidence) -> Iterator[_Reason]:
        if not (asset := self.config.asset_id):
            return
        if run.asset and run.asset != asset:
            yield _Reason(f"it is from the asset {run.asset}, not {asset}", by_label=True)
        if run.source != HARDWARE:
            return
        yield from (_Reason(f"it is from another asset: {mismatch}") for mismatch in self.mismatched_devices(run))
        serial_numbers, rig = self._serial_numbers(run), run.summary.rig
        for axis, found in serial_numbers.items():
            if not found and run.passed:
                yield _Reason(f"it is not traceable to the asset {asset}: {axis} reported no serial number")
        if run.passed and not (run.asset or serial_numbers or rig in (asset, *self.grant.rigs)):
            yield _Reason(f"its rig {rig} is not traceable to the asset {asset}: it has no label `asset`")

    def _time_exclusions(self, time: datetime | None, event: str, may_be_future: bool) -> Iterator[_Reason]:
        if time and self.window_from and time < self.window_from:
            opens = f"the evidence window starts {self.window_from:{_TIME_FORMAT}}"
            yield _Reason(f"it has expired: {event} {time:{_TIME_FORMAT}}, and {opens}", expired=True)
        if time and time > self.now + _CLOCK_TOLERANCE and not may_be_future:
            yield _Reason(f"{event} {time:{_TIME_FORMAT}}, which is after this decision")


def _parts_of(build: str) -> list[str]:
    """Split a build label, ignoring case, the kind of punctuation and a leading `v`."""
    return re.findall(r"[^\W_]+", re.sub(r"^v(?=\d)", "", build.strip().lower()))


def _failed_regardless_of_twin(run: RunEvidence) -> bool:
    """Whether the run has a failure other than a comparison with its twin."""
    failed = [check.expression for check in run.summary.checks if check.failed]
    return len(run.failures) > sum(".twin." in expression or ".ahead." in expression for expression in failed)
