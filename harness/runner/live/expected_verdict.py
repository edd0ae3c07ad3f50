"""What a test expects of a run."""

from dataclasses import dataclass

from twinrig.analysis.run import Run
from twinrig.analysis.summary import summarise
from twinrig.record.verdict import Verdict
from twinrig.util.reason_codes import ReasonCode

# No test can expect these: something other than the scenario ended the run, or refused it.
_NEVER_EXPECTED = frozenset(
    {
        ReasonCode.RUN_ABANDONED,
        ReasonCode.TEST_FAILED_DURING_RUN,
        ReasonCode.OPERATOR_STOP,
        ReasonCode.HARNESS_FAILED,
        ReasonCode.PLACE_LOST,
        ReasonCode.INTERRUPTED,
        ReasonCode.HARDWARE_REQUIRED,
    }
)


@dataclass(frozen=True)
class ExpectedVerdict:
    """The outcome that a test expects of a run."""

    verdict: Verdict = Verdict.PASS
    reason: str = ""  # a reason code, or part of a message

    def is_met_by(self, run: Run) -> bool:
        """No test can be content with a motor that may be running, or with a run that others cut off."""
        if not run.result["stop"]["confirmed"] or _NEVER_EXPECTED.intersection(run.reason_codes):
            return False
        return run.verdict == self.verdict and (
            self.reason in run.reason_codes or self.reason in "\n".join(run.reasons)
        )


class RunNotPassed(AssertionError):
    """A run's outcome is not the one that its test wanted."""

    def __init__(self, run: Run, wanted: ExpectedVerdict) -> None:
        reason = f", for the reason {wanted.reason!r}" if wanted.reason else ""
        expected = "" if wanted == ExpectedVerdict() else f"\n  The test expected the verdict {wanted.verdict}{reason}."
        super().__init__(summarise(run.result) + expected)
        self.run = run
