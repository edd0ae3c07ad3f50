"""Withdrawal of an asset's authority when a map shows that its posterior has left the acceptance region."""

from collections.abc import Iterator
from pathlib import Path

from twinrig.ledger.append import ledger_of
from twinrig.ledger.authority_level import withdraw
from twinrig.ledger.store import Ledger
from twinrig.record.analyses.map import MapDocument
from twinrig.schema.authority import Level
from twinrig.schema.manifest import Manifest
from twinrig.studies.study import Study
from twinrig.util.errors import FileError

_EVENT = "posterior_outside_acceptance"


def check_manifest_applies(manifest: Manifest, study: Study, runs: Path) -> None:
    """Raise FileError unless a map of this study could withdraw this manifest's authority."""
    keys, error = manifest.keys, manifest.document.error
    if not keys.asset_id:
        raise error(("asset_id",), "is missing, so there is no authority to withdraw. Add it.")
    if _EVENT not in keys.withdraw_on:
        raise error(("withdraw_on",), f"does not list {_EVENT}, so a map cannot withdraw authority. Add it.")
    thresholds = keys.policy_acceptance
    if thresholds.posterior_coverage_required is None and thresholds.maximum_violation_probability is None:
        raise error(("policy_acceptance",), "has no threshold for a map. Add posterior_coverage_required.")
    if keys.policy_fingerprint and not (actual := study.job.policy_fingerprint()).startswith(keys.policy_fingerprint):
        raise error(
            ("policy_fingerprint",), f"does not match the study's policy, {actual}. Give that policy's manifest."
        )
    if not study.envelope.posteriors:
        raise study.document.error(("posterior",), "is missing, and --manifest needs it. Add the newest posterior.")
    if not ledger_of(runs).is_file():
        raise FileError(f"--runs {runs}: has no ledger to record a withdrawal in. Give the folder of the asset's runs.")


def withdraw_if_outside(manifest: Manifest, mapped: MapDocument, runs: Path) -> dict[str, str | None] | None:
    """If the map's estimates miss the manifest's thresholds, record a withdrawal in the ledger and return it."""
    if not (reasons := list(_missed_thresholds(manifest, mapped))):
        return None
    keys = manifest.keys
    level = Level.REDUCED if keys.authority and _EVENT in keys.authority.reduce_on else Level.WITHDRAWN
    entry = {
        "event": _EVENT,
        "level": level.name.lower(),
        "by": "twinrig map",
        "reason": "; ".join(reasons),
        "posterior_sha256": mapped.envelope.posterior_sha256,
        **({"posteriors": _list_posteriors(mapped)} if len(mapped.envelope.posteriors or ()) > 1 else {}),
        "manifest_sha256": manifest.sha256,
    }
    with Ledger(ledger_of(runs)) as ledger:
        withdraw(ledger, str(keys.asset_id), entry)
    return entry | {"asset_id": keys.asset_id}


def _list_posteriors(mapped: MapDocument) -> str:
    return ", ".join(f"{owner}: {sha256}" for owner, sha256 in (mapped.envelope.posteriors or {}).items())


def _missed_thresholds(manifest: Manifest, mapped: MapDocument) -> Iterator[str]:
    thresholds = manifest.keys.policy_acceptance
    coverage, violation = mapped.coverage.estimate, mapped.violation_probability.estimate or 0.0
    if (minimum := thresholds.posterior_coverage_required) is not None and coverage < minimum:
        yield f"the posterior's coverage is {coverage:.4g}, and the manifest requires {minimum:g}"
    if (maximum := thresholds.maximum_violation_probability) is not None and violation > maximum:
        yield f"the violation probability is {violation:.2g}, and the manifest allows {maximum:g}"
