"""Why a document of trends without a flag may still be no comfort."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from twinrig.evidence.gate.answer import counted
from twinrig.evidence.trends.figures import MARGIN
from twinrig.evidence.trends.movement import LEAST_NIGHTS

_STALE_DAYS = 4  # more than a weekend


def cautions_of(document: Mapping[str, Any]) -> list[str]:
    age = datetime.fromisoformat(document["created"]) - datetime.fromisoformat(document["nights"][-1]["began"])
    tests = [test for rig in document["rigs"] for test in rig["tests"]]
    live = [test for test in tests if not test["retired"]]
    margins = [one["judged_nights"] for test in live for one in test["series"] if one["kind"] == MARGIN]
    young = sum(0 < nights < LEAST_NIGHTS for nights in margins)
    missed = sum(test["verdicts"]["state"] == "undelivered" for test in live)
    cautions = {
        f"The last night was {age.days} days before this was written.": age.days >= _STALE_DAYS,
        f"The last night did not deliver {counted(missed, 'test')}.": missed,
        f"A drift cannot show in fewer than {LEAST_NIGHTS} nights, so it is not looked for in "
        f"{counted(young, 'margin')}.": young,
        f"No longer run, and not judged: {counted(len(tests) - len(live), 'test')}.": len(live) < len(tests),
        "Some things are left out, as listed below.": document["left_out"],
    }
    return [words for words, applies in cautions.items() if applies]
