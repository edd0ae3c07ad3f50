"""Campaign results as JUnit XML, with one suite for each rig. A job that did not run is an error, not a skip."""

import io
import re

from junitparser import Error, Failure, JUnitXml, Properties, Property, TestCase, TestSuite

from twinrig.campaign.results.model import CampaignResults, JobResult
from twinrig.record.verdict import Verdict

_ILLEGAL_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_of(results: CampaignResults) -> bytes:
    suites = []
    for rig in results.rigs:
        name = f"{results.name}.{rig.name}"
        suites.append(_suite(name, results.started, [_case(name, job) for job in results.jobs if job.rig == rig.name]))
    if results.unfinished:  # otherwise a campaign that was killed after its last job would appear to have passed
        suites.append(_unfinished_suite(results.name, results.started, results.unfinished))
    return _serialise(suites)


def junit_of_not_started(name: str, started: str, reason: str) -> bytes:
    return _serialise([_unfinished_suite(name, started, reason)])


def _case(suite_name: str, job: JobResult) -> TestCase:
    case = TestCase(_escape(job.title), _escape(suite_name), round(job.duration_s, 3))
    if job.properties:
        properties = Properties()
        for key, value in job.properties:
            properties.add_property(Property(_escape(key), _escape(value)))
        case.append(properties)
    if job.outcome != Verdict.PASS:
        case.append(_problem(job.outcome, job.reasons[0], job.output or "\n".join(job.reasons)))
    return case


def _problem(outcome: str, reason: str, details: str) -> Failure | Error:
    problem = (Failure if outcome == Verdict.FAIL else Error)(_escape(f"{outcome}: {reason}"), str(outcome))
    problem.text = _escape(details)
    return problem


def _unfinished_suite(name: str, started: str, reason: str) -> TestSuite:
    case = TestCase("the campaign ran to completion", _escape(name), 0.0)
    case.append(_problem(Verdict.ABORTED, reason, reason))
    return _suite(name, started, [case])


def _suite(name: str, started: str, cases: list[TestCase]) -> TestSuite:
    suite = TestSuite(_escape(name))
    suite.timestamp = started
    suite.add_testcases(cases)
    return suite


def _serialise(suites: list[TestSuite]) -> bytes:
    root, content = JUnitXml("twinrig"), io.BytesIO()
    root.extend(suites)
    root.update_statistics()
    root.write(content)  # not `pretty`, which drops the line breaks in attributes on some Python versions
    return content.getvalue() + b"\n"


def _escape(value: object) -> str:
    """Spell out the characters that XML does not allow, which junitparser would write unchanged."""
    return _ILLEGAL_IN_XML.sub(lambda found: ascii(found[0])[1:-1], str(value))
