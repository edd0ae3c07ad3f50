"""Withdraws an asset's authority when a map shows that its posterior has left the acceptance region."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinrig.evidence.ledger.entering import ledger_of
from twinrig.evidence.ledger.store import Ledger
from twinrig.evidence.standing import withdraw
from twinrig.files.authority import Level
from twinrig.files.errors import FileError
from twinrig.files.manifest import Manifest
from twinrig.region.study import Study

EVENT = "posterior_outside_acceptance"


def check_applies(manifest: Manifest, study: Study, runs: Path) -> None:
    """Raise FileError unless a map of this study could raise the event for this manifest."""
    keys, error = manifest.keys, manifest.document.error
    if not keys.asset_id:
        raise error(("asset_id",), "is missing, so there is no authority to withdraw. Add it.")
    if EVENT not in keys.withdraw_on:
        raise error(("withdraw_on",), f"lacks {EVENT}, so a map cannot withdraw authority. Add it.")
    wanted = keys.policy_acceptance
    if wanted.posterior_coverage_required is None and wanted.maximum_violation_probability is None:
        raise error(("policy_acceptance",), "has no threshold for a map. Add posterior_coverage_required.")
    if keys.policy_fingerprint and not (own := study.subject.policy_fingerprint()).startswith(keys.policy_fingerprint):
        raise error(("policy_fingerprint",), f"is not that of the study's policy, {own}. Give this policy's manifest.")
    if not study.keys.posterior:
        raise study.document.error(("posterior",), "is missing, and --manifest asks about it. Add the newest one.")
    if not ledger_of(runs).is_file():
        raise FileError(f"--runs {runs}: has no ledger to record a withdrawal in. Give the folder of the asset's runs.")


def withdraw_if_outside(manifest: Manifest, mapped: Mapping[str, Any], runs: Path) -> dict[str, Any] | None:
    """Enter the withdrawal in the ledger and return it, if the map's estimates miss the manifest's thresholds."""
    if not (reasons := list(_shortfalls(manifest, mapped))):
        return None
    keys = manifest.keys
    level = Level.REDUCED if keys.authority and EVENT in keys.authority.reduce_on else Level.WITHDRAWN
    body = {"event": EVENT, "level": level.name.lower(), "by": "twinrig map", "reason": "; ".join(reasons)}
    body |= {"posterior_sha256": mapped["envelope"]["posterior_sha256"], "manifest_sha256": manifest.sha256}
    with Ledger(ledger_of(runs)) as ledger:
        withdraw(ledger, str(keys.asset_id), body)
    return body | {"asset_id": keys.asset_id}


def _shortfalls(manifest: Manifest, mapped: Mapping[str, Any]) -> Iterator[str]:
    wanted = manifest.keys.policy_acceptance
    coverage, violation = mapped["coverage"]["estimate"], mapped["violation_probability"]["estimate"] or 0.0
    if (least := wanted.posterior_coverage_required) is not None and coverage < least:
        yield f"the posterior's coverage is {coverage:.4g}, and the manifest asks for {least:g}"
    if (most := wanted.maximum_violation_probability) is not None and violation > most:
        yield f"the violation probability is {violation:.2g}, and the manifest allows {most:g}"
