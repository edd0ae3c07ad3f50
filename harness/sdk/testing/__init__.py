"""The conformance suite for drivers. Subclass `ConformanceSuite` in a test file, and pytest runs it."""

import pytest

pytest.register_assert_rewrite("twinrig.sdk.testing.suite", "twinrig.sdk.testing.vectors")

from twinrig.sdk.testing.bench import EmulatedRun, EmulatorBench  # noqa: E402
from twinrig.sdk.testing.suite import BehaviourSuite, ConformanceSuite  # noqa: E402
from twinrig.sdk.testing.vectors import Vector, check_vector  # noqa: E402

__all__ = ["BehaviourSuite", "ConformanceSuite", "EmulatedRun", "EmulatorBench", "Vector", "check_vector"]
