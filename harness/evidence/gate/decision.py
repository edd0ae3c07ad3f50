"""The gate's decision, as plain data."""

import os
from datetime import datetime
from typing import Any

from twinrig.release.gate import decision


def decide(
    manifest: str | os.PathLike[str],
    runs: str | os.PathLike[str],
    now: datetime | str | None = None,
    policy: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Return the document that `twinrig gate --json` prints. Raises FileError for an invalid manifest."""
    return decision.decide(manifest, runs, now, policy=policy).to_json()
