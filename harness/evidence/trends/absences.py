"""Tests that a campaign has lately scheduled, and that were red with no run. Only the nights' accounts tell."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinrig.evidence.nights.night import NIGHTS_FOLDER, NOT_RUN, nights_in
from twinrig.evidence.nights.publishing import ACCOUNT_FILE
from twinrig.evidence.verdict import Verdict
from twinrig.files.errors import FileError
from twinrig.files.stored import read_stored


@dataclass
class Absence:
    test: str
    rig: str
    reason: str  # of the last night
    nights: list[str] = field(default_factory=list)  # newest first
    last_runs: set[str] = field(default_factory=set)  # of the night before those

    @property
    def words(self) -> str:
        return f"has had no run since the night {self.nights[-1]}: {self.reason}"


def read_absences(runs: Path) -> tuple[list[Absence], list[str]]:
    """And what could not be read."""
    unread: list[str] = []
    campaigns = sorted((runs / NIGHTS_FOLDER).glob("*"))
    return [absence for folder in campaigns for absence in _absences(_accounts(folder, unread))], unread


Account = dict[tuple[str, str], list[dict[str, Any]]]  # the seeds of each test and rig


def _absences(accounts: Iterator[tuple[str, Account]]) -> list[Absence]:
    night, newest = next(accounts, ("", Account()))
    found = [
        Absence(*key, "; ".join(seeds[0]["reasons"]), [night]) for key, seeds in newest.items() if _is_absent(seeds)
    ]
    unsettled = list(found)
    while unsettled and (earlier := next(accounts, None)):
        night, account = earlier
        for absence in list(unsettled):
            if _is_absent(seeds := account.get((absence.test, absence.rig), [])):
                absence.nights.append(night)
            else:
                absence.last_runs = {name for seed in seeds for name in seed["runs"]}
                unsettled.remove(absence)
    return found


def _is_absent(seeds: list[dict[str, Any]]) -> bool:
    """A pytest test can also fail, or die, before it begins a run."""
    return bool(seeds) and all(
        seed["outcome"] == NOT_RUN or (seed["outcome"] != Verdict.PASS and not seed["runs"]) for seed in seeds
    )


def _accounts(campaign_folder: Path, unread: list[str]) -> Iterator[tuple[str, Account]]:
    """Newest first."""
    for folder in reversed(nights_in(campaign_folder)):
        account: Account = defaultdict(list)
        try:
            for test in read_stored(folder / ACCOUNT_FILE, "night")["tests"]:
                account[test["test"], test["rig"]].append({key: test[key] for key in ("outcome", "reasons", "runs")})
        except FileError as error:
            unread.append(str(error))
        except (KeyError, TypeError):
            unread.append(f"{folder / ACCOUNT_FILE}: has been edited or damaged.")
        else:
            yield folder.name, account
