"""A run in a few lines of text, for the terminal and for pytest.

A run's figures as the properties of a JUnit test case.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.analysis.judge import shadow
from twinrig.analysis.judge.authority import describe_withdrawal
from twinrig.analysis.judge.effects import describe_attempt
from twinrig.config.units import show

Result = Mapping[str, Any]
_MOST_LINES = 8  # of one kind; run.json has them all


def headline(result: Result) -> str:
    scenario = f"{result['scenario']} {describe_case(result)}".rstrip()
    source = result["source"]
    if source == "hardware" and (served := [n for n, own in result.get("sources", {}).items() if own == "emulated"]):
        source += f", against an emulated {' and '.join(served)}"
    return f"{result['verdict'].upper()}  {scenario} on {result['rig']}, seed {result['seed']} ({source})"


def describe_case(result: Result) -> str:
    values = ", ".join(f"{key}={value}" for key, value in result.get("case", {}).items())
    return f"[{values}]" if values else ""


def check_outcome(check: Result) -> str:
    """Of a check or a measurement."""
    if check["broken"]:
        return "BROKE"
    if check["passed"] is None:
        return "taken"
    return "no data" if not check["passed"] else "vacuous" if check.get("vacuous") else "held"


def describe_margin(check: Result) -> str:
    if check["margin"] is None:
        return ""
    return f"margin {check['margin']:+.4g} {check['unit']}".rstrip() + f" at {show(check['worst_at_s'], 's')}"


def _describe_window(item: Result) -> str:
    window = item.get("between_s")
    return f", between {show(window[0], 's')} and {show(window[1], 's')}" if window else ""


def describe_check(check: Result) -> str:
    words = f"{check['kind']}: {check['expression']}"
    if check["kind"] == "whenever":
        words = f"whenever: {check['trigger']}, then: {check['expression']}, within {show(check['within_s'], 's')}"
    if "held_for_s" in check:
        words += f", held for {show(check['held_for_s'], 's')}"
    return words + _describe_window(check)


def describe_measurement(taken: Result) -> str:
    words = f"{taken['kind']}: {taken['expression']}"
    words += "".join(f", {key}: {taken[key]}" for key in ("when", "to") if key in taken)
    words += f", at {show(taken['at_s'], 's')}" if "at_s" in taken else ""
    words += f", rank {100 * taken['rank']:g} %" if "rank" in taken else ""
    return words + _describe_window(taken)


def describe_value(taken: Result, key: str = "value") -> str:
    """A measurement's value, margin or limit."""
    if taken.get(key) is None:
        return ""
    scale, unit = (100, "%") if taken["kind"] == "overshoot" else (1, taken["unit"])
    return "+" * (key == "margin" and taken[key] >= 0) + show(scale * taken[key], unit)


def describe_limits(taken: Result) -> str:
    limits = {"min": "at least", "max": "at most"}
    return " and ".join(f"{words} {describe_value(taken, key)}" for key, words in limits.items() if key in taken)


def describe_wait(wait: Result) -> str:
    return f"{'held' if wait['held'] else 'RAN OUT'} at {show(wait['time_s'], 's')}"


def describe_expected(expected: Result) -> str:
    came = "never came" if expected["at_s"] is None else f"came at {show(expected['at_s'], 's')}"
    return f"{expected['event']} of {expected['axis']} {came}"


def describe_policy(policy: Result) -> str:
    age = (
        "" if policy["max_age_s"] is None else f"; its command was {show(1e3 * policy['max_age_s'], 'ms')} old at most"
    )
    return f"answered at {show(policy['rate_hz'], 'Hz')}{age}"


def describe_effect(result: Result, fault: Result) -> str:
    """Of a fault in the negative control."""
    if not fault["changed"]:
        return "changed nothing"
    units = {item["name"]: item.get("unit", "") for item in (*result.get("measurements", []), *result["checks"])}
    moved = [f"{name} {by:+.4g} {units.get(name, '')}".rstrip() for name, by in fault["margins"].items() if by]
    return f"moved margins: {', '.join(moved)}" if moved else "changed the run, but no margin"


def describe_dose(fault: Result) -> str:
    words = f"applied {fault['applied']} of {fault['eligible']}"
    if dose := fault.get("dose"):
        scale, unit = (1, dose["unit"]) if dose["unit"] else (100, "%")
        words += f", {show(scale * dose['delivered'], unit)} ({show(scale * dose['asked'], unit)} asked)"
    words += f", limit bound for {show(fault['bound_s'], 's')}" if "bound_s" in fault else ""
    return words + {"baseline": "; a baseline at level zero", "none": "; NO EFFECT"}.get(fault.get("effect", ""), "")


def describe_timing(timing: Result) -> str:
    if timing["clock"] == "virtual":
        return f"{timing['ticks']} ticks in virtual time"
    emulator = f" (and {timing['emulator_missed']} by the emulator)" if timing["emulator_missed"] else ""
    return (
        f"{timing['ticks']} ticks, {timing['missed']} missed{emulator}; late {timing['late_p99_us']:.1f} us (p99), "
        f"work {timing['work_p50_us']:.1f} us (median); "
        f"{'with' if timing['realtime_priority'] else 'WITHOUT'} real-time priority"
    )


def _rows(result: Result) -> Iterator[tuple[str, str]]:
    if result["timing"]["ticks"]:
        yield from _rows_of_the_test(result)
    for axis, stop in result["stop"]["axes"].items():
        yield (
            "stop",
            f"{axis}: " + (f"confirmed after {stop['took_s']:.2f} s" if stop["confirmed"] else "NOT CONFIRMED"),
        )
    yield from (("note", note) for note in result["notes"])
    yield "run", result["path"]


def _rows_of_the_test(result: Result) -> Iterator[tuple[str, str]]:
    measurements = result.get("measurements", [])
    width = max((len(item["name"]) for item in result["checks"] + measurements + result["faults"]), default=0)
    for check in result["checks"]:
        yield "check", f"{check['name']:{width}}  {check_outcome(check):7}  {describe_margin(check)}"
        if check["broken"]:
            yield "", f"  {describe_check(check)}"
            values = check["values_at_worst"].items()
            yield (
                "",
                "  where "
                + ", ".join(f"{name} = {'inf' if value is None else f'{value:.5g}'}" for name, value in values),
            )
    for taken in measurements:
        words = describe_value(taken)
        if taken["margin"] is not None:
            words += f", margin {describe_value(taken, 'margin')} ({describe_limits(taken)})"
        yield "value", f"{taken['name']:{width}}  {check_outcome(taken):7}  {words}"
    for wait in result.get("waits", []):
        yield "wait", f"{wait['condition']}: {describe_wait(wait)}"
    for expected in result["expect"]:
        yield "expect", describe_expected(expected)
    for fault in result["faults"]:
        yield "fault", f"{fault['name']:{width}}  {describe_dose(fault)}"
    for fault in result.get("control", {}).get("faults", []):
        yield "effect", f"{fault['name']:{width}}  {describe_effect(result, fault)} (as {result['control']['form']})"
    for action in result["actions"]:
        yield (
            "action",
            f"{action['name']} at {show(action['time_s'] or 0, 's')}" + ("" if action["worked"] else " FAILED"),
        )
    for event in result["events"]:
        yield "event", f"{event['event']} of {event['axis']} at {show(event['time_s'], 's')}"
    for signal, residual in result["residuals"].items():
        if result["sources"][signal.partition(".")[0]] != "simulated" and residual["rmse"] is not None:
            yield (
                "twin",
                f"{signal} differs by {show(residual['rmse'], residual['unit'])} RMS, {residual['max']:.4g} at most",
            )
    yield from _rows_of_authority(result)
    if "policy" in result:
        yield "policy", describe_policy(result["policy"])
    if "load" in result:
        yield "load", result["load"]
    yield "timing", describe_timing(result["timing"])


def _rows_of_authority(result: Result) -> Iterator[tuple[str, str]]:
    yield from _first_few("read", [describe_attempt(attempt) for attempt in result.get("effects", [])])
    if found := result.get("authority"):
        share = f"{100 * found['granted_share']:.4g} %"
        yield "kernel", f"{found['policy_version']} had authority over {found['asset_id']} in {share} of ticks"
        spans = [(refusal["reason"], refusal["from_s"], refusal["to_s"]) for refusal in found["refusals"]]
        yield from _first_few("kernel", [f"refused from {a:.4g} s to {b:.4g} s, for: {why}" for why, a, b in spans])
        yield from (("kernel", f"authority {describe_withdrawal(taken)}") for taken in found["withdrawals"])
    if "shadow" in result:
        yield from (("shadow", line) for line in shadow.describe(result["shadow"]))


def _first_few(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    yield from ((label, line) for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield label, f"and {len(lines) - _MOST_LINES} more"


def summarise(result: Result) -> str:
    reasons = [f"  - {line}" for reason in result["reasons"] for line in reason.splitlines()]
    return "\n".join([headline(result), *reasons, *(f"  {label:7}{text}".rstrip() for label, text in _rows(result))])


def properties_of(result: Mapping[str, Any]) -> list[tuple[str, object]]:
    properties = [(f"twinrig.{key}", result[key]) for key in ("scenario", "rig", "seed", "source", "verdict", "path")]
    properties += [("twinrig.requirement", requirement) for requirement in result["requirements"]]
    properties += [(f"twinrig.label.{key}", value) for key, value in result["labels"].items()]
    properties += [(f"twinrig.measurement.{taken['name']}", taken["value"]) for taken in result["measurements"]]
    return properties + [(f"twinrig.margin.{check['name']}", check["margin"]) for check in result["checks"]]
