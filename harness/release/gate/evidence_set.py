"""The evidence that counts for one release, and what was set aside.

Which posterior stands for each axis that the policy commands.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from twinrig.release.gate.answer import EMULATED, HARDWARE, is_same, short
from twinrig.release.gate.inventory import Analysis, Inventory
from twinrig.release.gate.run_evidence import DAMAGE, RunEvidence, moment_of
from twinrig.schema.manifest import Grant, ManifestConfig

UNNAMED_AXIS = ""  # where no run or map names the policy's axes

_MINUTE = "%Y-%m-%d %H:%M UTC"
_CLOCK_SLACK = timedelta(minutes=5)  # between the bench's computer and this one


def axes_measured(inventory: Inventory, analysis: Analysis) -> set[str]:
    """Return the axes that the analysis's data was recorded on. A log may name none."""
    if named := {str(data["axis"]) for data in analysis.recordings if data.get("axis")}:
        return named
    if isinstance(reading := analysis.content.get("reading"), dict) and reading.get("axis"):
        return {str(reading["axis"])}
    plans = [run.record.plan for run in inventory.attempts if run.record and analysis.has_read(run)]
    driven = [[name for name, axis in plan.axes.items() if axis.mode] for plan in plans]
    return {names[0] for names in driven if len(names) == 1}


def choose_posteriors(keys: ManifestConfig, inventory: Inventory) -> dict[str, str | None]:
    """Return the hash of each axis's posterior, or None if it has none. No posterior serves two axes."""
    maps = [
        analysis
        for analysis in inventory.analyses
        if analysis.kind == "map" and is_same(keys.policy_fingerprint, analysis.content.get("policy_fingerprint"))
    ]
    runs = [
        run for run in inventory.attempts if is_same(keys.policy_fingerprint, run.identities.get("policy_fingerprint"))
    ]
    sources = [*(found.content for found in maps), *(run.identities for run in runs)]
    axes = sorted({str(axis) for source in sources for axis in source.get("policy_axes") or ()}) or [UNNAMED_AXIS]
    posteriors = [analysis for analysis in inventory.analyses if analysis.kind == "posterior"]
    measured = {posterior.sha256: axes_measured(inventory, posterior) for posterior in posteriors}
    pinned = keys.posterior_sha256 if isinstance(keys.posterior_sha256, dict) else {}
    preferred = [keys.posterior_sha256] if isinstance(keys.posterior_sha256, str) else []
    preferred = preferred or [found.posterior_sha256 for found in maps if found.posterior_sha256][-1:]
    if len(axes) == 1:
        pinned = dict.fromkeys(axes, preferred[0]) | pinned if preferred else pinned
    chosen: dict[str, str | None] = {}
    for axis in axes:
        if axis in pinned:
            chosen[axis] = next((found for found in measured if is_same(pinned[axis], found)), pinned[axis])
            others = measured.get(str(chosen[axis]), set()) - {axis}
            is_assigned = isinstance(keys.posterior_sha256, dict) and not others.intersection(axes)
            if others and axis != UNNAMED_AXIS and not is_assigned:
                chosen[axis] = None
        else:
            own = [found for found, names in measured.items() if _is_of_axis(names, axis, len(axes))]
            wanted = [found for found in own if any(is_same(start, found) for start in preferred)]
            chosen[axis] = next(reversed(wanted or own), None)
        if list(chosen.values()).count(chosen[axis]) > 1:
            chosen[axis] = None
    return chosen


def _is_of_axis(measured: set[str], axis: str, axis_count: int) -> bool:
    return measured == {axis} or axis == UNNAMED_AXIS or (not measured and axis_count == 1)


class _Expired(str):
    """The reason for setting aside evidence that is only too old."""


class _Mislabelled(str):
    """The reason for setting aside a run whose label may only be mistyped."""


@dataclass
class EvidenceSet:
    keys: ManifestConfig
    inventory: Inventory
    now: datetime
    posteriors: dict[str, str | None] = field(default_factory=dict)  # the hash of each axis's
    attempts: list[RunEvidence] = field(default_factory=list)
    analyses: list[Analysis] = field(default_factory=list)
    set_aside: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def gather(cls, keys: ManifestConfig, inventory: Inventory, now: datetime) -> "EvidenceSet":
        case = cls(keys, inventory, now)
        case.posteriors = choose_posteriors(keys, inventory)
        for attempt in inventory.attempts:
            if attempt.source == HARDWARE and attempt.served_drives and not case.is_of_a_build_alone:
                attempt.count_as(EMULATED)
        for analysis in inventory.analyses:
            if reason := next(case._objections_to_analysis(analysis), None):
                content = analysis.content
                failed = content.get("passed") is False or any(map(content.get, ("drifted", "alarms", "missed")))
                case._put_aside(analysis.kind, analysis.path, analysis.source, reason, failed)
            else:
                case.analyses.append(analysis)
        originals: dict[tuple[Any, ...], str] = {}
        for attempt in inventory.attempts:
            reason = next(case._objections_to_run(attempt), None)
            key = (*(attempt.result[key] for key in ("started", "scenario", "seed", "verdict")), bool(attempt.doubts))
            key += (bool(attempt.failures),)  # one that broke something is no copy of one that did not
            if not reason and attempt.started and key in originals:
                reason = f"it is a copy of {originals[key]}"
            if reason:
                case._put_aside("run", attempt.path or attempt.name, attempt.source, reason, bool(attempt.failures))
            else:
                originals[key] = attempt.path or attempt.name
                case.attempts.append(attempt)
        return case

    @property
    def grant(self) -> Grant:
        return self.keys.authority or Grant()

    @property
    def is_of_a_build_alone(self) -> bool:
        """Only then is a real controller with an emulated drive evidence from hardware."""
        return self.keys.profile == "requirements" and not (self.keys.asset_id or self.keys.policy_fingerprint)

    @property
    def window_from(self) -> datetime | None:
        window_s = self.keys.evidence_window or self.grant.valid_for
        return self.now - timedelta(seconds=window_s) if window_s else None

    @property
    def driven(self) -> list[RunEvidence]:
        """The runs in which what is under release was in control, as it is not in a shadow run."""
        return [attempt for attempt in self.attempts if not self._is_only_shadowed(attempt)]

    @property
    def shadows(self) -> list[RunEvidence]:
        return [attempt for attempt in self.attempts if is_same(self.keys.policy_fingerprint, attempt.shadowed_policy)]

    @property
    def pilots(self) -> list[RunEvidence]:
        return [attempt for attempt in self.driven if attempt.authority.get("stage") == "pilot"]

    def of_kind(self, kind: str) -> list[Analysis]:
        """Oldest first."""
        return [analysis for analysis in self.analyses if analysis.kind == kind]

    def hint(self, kind: str) -> str:
        """For a refusal that says there is none, while the folder holds some."""
        reasons = [aside["reason"] for aside in self.set_aside if aside["kind"] == kind]
        return f" ({len(reasons)} set aside; the newest because {reasons[-1]})" if reasons else ""

    def of_axis(self, kind: str, axis: str) -> list[Analysis]:
        """Return the analyses of that axis's posterior, oldest first."""
        return [found for found in self.of_kind(kind) if is_same(self.posteriors[axis], found.posterior_sha256)]

    def other_devices(self, attempt: RunEvidence) -> list[str]:
        """Describe each of its drives whose serial number is not the one that the manifest names."""
        devices = attempt.identities.get("devices") or {}
        return [
            f"{axis} has the serial number {found}, not {wanted}"
            for axis, wanted in self.grant.devices.items()
            if (found := devices.get(axis, {}).get("serial_number")) and str(found).lower() != wanted.lower()
        ]

    def _put_aside(self, kind: str, path: str, source: str, reason: str, failed: bool) -> None:
        aside = {"kind": kind, "path": path, "source": source, "reason": str(reason), "failed": failed}
        self.set_aside.append(
            aside | {"expired": isinstance(reason, _Expired), "by_label": isinstance(reason, _Mislabelled)}
        )

    def _is_only_shadowed(self, attempt: RunEvidence) -> bool:
        wanted = self.keys.policy_fingerprint
        return is_same(wanted, attempt.shadowed_policy) and not is_same(
            wanted, attempt.identities.get("policy_fingerprint")
        )

    def _objections_to_analysis(self, analysis: Analysis) -> Iterator[str]:
        if self.keys.profile == "requirements":
            yield "the profile requirements rests on runs alone"
        is_of_a_policy = analysis.kind in ("map", "transfer")
        if is_of_a_policy:
            yield from self._objections_to_policy(analysis.content.get("policy_fingerprint"))
        if analysis.posterior_sha256 or not is_of_a_policy:
            yield from self._objections_to_twin(analysis)
        yield from self._objections_to_data(analysis)
        yield from self._objections_to_time(moment_of(analysis.created), "it was made", may_be_ahead=True)
        if analysis.kind == "validation":
            # Validating again on the same old recording says nothing new of the machine.
            yield from self._objections_to_time(_newest_data(analysis), "its data was recorded", may_be_ahead=True)

    def _objections_to_twin(self, analysis: Analysis) -> Iterator[str]:
        twin, measured = analysis.posterior_sha256, axes_measured(self.inventory, analysis)
        axis = next((axis for axis, chosen in self.posteriors.items() if is_same(chosen, twin)), None)
        if axis is None:
            chosen = " or ".join(short(chosen) for chosen in self.posteriors.values() if chosen)
            of_axes = f", from the data of {' and '.join(sorted(measured))}" if measured else ""
            yield f"it is of another twin ({short(twin)}{of_axes}{f', not {chosen}' if chosen else ''})"
        elif analysis.kind in ("validation", "track") and measured:
            fitted = [axes_measured(self.inventory, found) for found in self.inventory.analyses if found.sha256 == twin]
            own = (fitted[0] if fitted else set()) or {axis}
            if measured != own and own != {UNNAMED_AXIS}:
                yield f"its data is of {' and '.join(sorted(measured))}, and its posterior is of {min(own)}"

    def _objections_to_data(self, analysis: Analysis) -> Iterator[str]:
        """An analysis names no asset, but the runs that it read may."""
        for attempt in (attempt for attempt in self.inventory.attempts if analysis.has_read(attempt)):
            if self.keys.asset_id and attempt.asset not in (None, self.keys.asset_id):
                yield f"its data, {attempt.name}, is of the asset {attempt.asset}, not {self.keys.asset_id}"
            yield from (f"its data, {attempt.name}, is of another asset: {one}" for one in self.other_devices(attempt))
            if analysis.content.get("source") == HARDWARE != attempt.source:
                yield f"it says hardware, but its data, {attempt.name}, is {attempt.source}"

    def _objections_to_run(self, attempt: RunEvidence) -> Iterator[str]:
        if attempt.doubts and not attempt.identities:
            return  # nothing shows that it is some other release's
        keys = self.keys
        is_other_policy = not is_same(keys.policy_fingerprint, attempt.identities.get("policy_fingerprint"))
        if keys.profile == "transfer" and is_other_policy and not self._is_only_shadowed(attempt):
            readers = (analysis for analysis in self.analyses if analysis.has_read(attempt))
            yield from (f"it is of another policy, and serves as the data of {reader.path}" for reader in readers)
        # A build is named by its label, so its failure stands even if the test gave the policy other parameters.
        is_bound_by_policy = keys.profile == "transfer" or (keys.policy_fingerprint and not attempt.failures)
        if is_bound_by_policy and not self._is_only_shadowed(attempt):
            yield from self._objections_to_policy(attempt.identities.get("policy_fingerprint"))
        yield from self._objections_to_build(attempt)
        yield from self._objections_to_asset(attempt)
        # What the machine did wrong stays wrong, whichever twin ran beside it.
        if keys.profile == "transfer" and not _failed_by_itself(attempt):
            for axis, twin in (attempt.identities.get("twins") or {}).items():
                chosen = self.posteriors.get(axis) or self.posteriors.get(UNNAMED_AXIS)
                if chosen and twin.get("posterior") and not is_same(chosen, twin["posterior"]):
                    yield f"it is of another twin ({short(twin['posterior'])} for {axis}, not {short(chosen)})"
        yield from self._objections_to_time(attempt.started, "it started", may_be_ahead=not attempt.passed)

    def _objections_to_policy(self, fingerprint: Any) -> Iterator[str]:
        if not (wanted := self.keys.policy_fingerprint):
            yield "the manifest names no policy_fingerprint"
        elif not is_same(wanted, fingerprint):
            yield f"it is of another policy ({short(fingerprint)}, not {short(wanted)})"

    def _objections_to_build(self, attempt: RunEvidence) -> Iterator[str]:
        wanted, build = self.keys.build, attempt.result["labels"].get("build")
        is_bound_by_policy = self.keys.profile == "transfer"
        if not wanted and not is_bound_by_policy:
            yield "the manifest names no build"
        elif wanted and build and build != wanted:
            yield f"it is of the build {build}, not {wanted}"
        elif wanted and not build and not (is_bound_by_policy and attempt.failures):
            yield _Mislabelled("it has no label `build`")

    def _objections_to_asset(self, attempt: RunEvidence) -> Iterator[str]:
        if not (asset := self.keys.asset_id):
            return
        if attempt.asset and attempt.asset != asset:
            yield _Mislabelled(f"it is of the asset {attempt.asset}, not {asset}")
        if attempt.source != HARDWARE:
            return
        devices = attempt.identities.get("devices") or {}
        serials = {axis: devices[axis].get("serial_number") for axis in self.grant.devices if axis in devices}
        yield from (f"it is of another asset: {one}" for one in self.other_devices(attempt))
        for axis, found in serials.items():
            if not found and attempt.passed:
                yield f"nothing ties it to the asset {asset}: {axis} gave no serial number"
        is_tied = attempt.asset or serials or attempt.result["rig"] in (asset, *self.grant.rigs)
        if attempt.passed and not is_tied:
            yield f"nothing ties its rig {attempt.result['rig']} to the asset {asset}: it has no label `asset`"

    def _objections_to_time(self, moment: datetime | None, verb: str, may_be_ahead: bool) -> Iterator[str]:
        if moment and self.window_from and moment < self.window_from:
            opens = f"the window opens {self.window_from:{_MINUTE}}"
            yield _Expired(f"it has expired: {verb} {moment:{_MINUTE}}, and {opens}")
        if moment and moment > self.now + _CLOCK_SLACK and not may_be_ahead:
            yield f"{verb} {moment:{_MINUTE}}, which is after this decision"


def _newest_data(analysis: Analysis) -> datetime | None:
    try:
        return max(filter(None, (moment_of(data.get("date")) for data in analysis.content["data"])), default=None)
    except DAMAGE:
        return None


def _failed_by_itself(attempt: RunEvidence) -> bool:
    broken = [str(check.get("expression")) for check in attempt.result["checks"] if check.get("broken")]
    against_twin = [expression for expression in broken if ".twin." in expression or ".ahead." in expression]
    return len(attempt.failures) > len(against_twin)
