"""A run's figures as the properties of a JUnit test case."""

from collections.abc import Mapping
from typing import Any


def properties_of(result: Mapping[str, Any]) -> list[tuple[str, object]]:
    properties = [(f"twinrig.{key}", result[key]) for key in ("scenario", "rig", "seed", "source", "verdict", "path")]
    properties += [("twinrig.requirement", requirement) for requirement in result["requirements"]]
    properties += [(f"twinrig.label.{key}", value) for key, value in result["labels"].items()]
    properties += [(f"twinrig.measurement.{taken['name']}", taken["value"]) for taken in result["measurements"]]
    return properties + [(f"twinrig.margin.{check['name']}", check["margin"]) for check in result["checks"]]
