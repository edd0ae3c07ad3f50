"""A night as JUnit XML, with one suite for each rig. What did not run is an error, and never a skip."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from twinrig.campaign.results import summary
from twinrig.record.verdict import Verdict

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    def clean(words: object) -> str:
        return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], str(words))

    element = ElementTree.SubElement(parent, tag, {name: clean(value) for name, value in attributes.items()})
    element.text = clean(text) or None
    return element


def _add_suite(root: ElementTree.Element, name: str, started: str, tests: Sequence[Mapping[str, Any]]) -> None:
    suite = _add(root, "testsuite", name=name, timestamp=started, time=round(sum(t["took_s"] for t in tests), 3))
    for test in tests:
        case = _add(suite, "testcase", classname=name, name=summary.name_of(test), time=round(test["took_s"], 3))
        if test["properties"]:
            properties = _add(case, "properties")
            for key, value in test["properties"]:
                _add(properties, "property", name=key, value=value)
        if test["outcome"] != Verdict.PASS:
            message = f"{test['outcome']}: {test['reasons'][0]}"
            tag = "failure" if test["outcome"] == Verdict.FAIL else "error"
            _add(case, tag, test["text"] or "\n".join(test["reasons"]), message=message, type=test["outcome"])


def junit_of(account: summary.Account) -> bytes:
    root = ElementTree.Element("testsuites", name="twinrig")
    for rig in account["rigs"]:
        tests = [test for test in account["tests"] if test["rig"] == rig["name"]]
        _add_suite(root, f"{account['name']}.{rig['name']}", account["started"], tests)
    if account["unfinished"]:  # or a night that was cut off after its last test would look green
        whole: dict[str, Any] = {
            "test": "the campaign ran to its end",
            "reasons": [account["unfinished"]],
            "seed": None,
        }
        whole |= {"outcome": Verdict.ABORTED.value, "took_s": 0.0, "properties": [], "text": ""}
        _add_suite(root, account["name"], account["started"], [whole])
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
        element.set("skipped", "0")
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"
