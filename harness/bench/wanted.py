"""What a test expects of a run."""

from dataclasses import dataclass

from twinrig.bench.wording import HARNESS_FAILED, NOT_AS_REQUIRED, PLACE_LOST, STOPPED_BY_OPERATOR
from twinrig.evidence.run import Run
from twinrig.evidence.summary import summarise
from twinrig.evidence.verdict import Verdict

ABANDONED = "the test ended without waiting for the run"
FAILED_MEANWHILE = "the test failed while the run was going"


@dataclass(frozen=True)
class Wanted:
    """The outcome that a test expects of a run."""

    verdict: Verdict = Verdict.PASS
    reason: str = ""

    def is_met_by(self, run: Run) -> bool:
        """No test can be content with a motor that may be running, or with a run that others cut off."""
        never_wanted = (ABANDONED, FAILED_MEANWHILE, STOPPED_BY_OPERATOR, HARNESS_FAILED, PLACE_LOST, "interrupted by")
        if not run.result["stop"]["confirmed"] or any(reason.startswith(never_wanted) for reason in run.reasons):
            return False
        if any(reason.endswith(NOT_AS_REQUIRED) for reason in run.reasons):  # it is not the refusal that was meant
            return False
        return run.verdict == self.verdict and self.reason in "\n".join(run.reasons)


class RunNotPassed(AssertionError):
    """A run's outcome is not the one that its test wanted."""

    def __init__(self, run: Run, wanted: Wanted) -> None:
        reason = f", for the reason {wanted.reason!r}" if wanted.reason else ""
        expected = "" if wanted == Wanted() else f"\n  The test expected the verdict {wanted.verdict}{reason}."
        super().__init__(summarise(run.result) + expected)
        self.run = run
