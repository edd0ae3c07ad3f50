"""The verdict that a test expects of a run, and the error if it gets another."""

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
        """Whether the run ended as expected. An unconfirmed stop, or a run that was cut off, never does."""
        if not run.evaluation.stop.confirmed or _NEVER_EXPECTED.intersection(run.reason_codes):
            return False
        return run.verdict == self.verdict and (
            self.reason in run.reason_codes or self.reason in "\n".join(run.reasons)
        )


class RunNotPassed(AssertionError):
    """A run's outcome is not the one that its test expected."""

    def __init__(self, run: Run, expected: ExpectedVerdict) -> None:
        message = summarise(run.evaluation)
        if expected != ExpectedVerdict():
            reason = f", for the reason {expected.reason!r}" if expected.reason else ""
            message += f"\n  The test expected the verdict {expected.verdict}{reason}."
        super().__init__(message)
        self.run = run
