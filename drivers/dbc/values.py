"""A value that a scenario gives to a signal of a DBC file."""

import re

from twinrig.drivers.dbc.catalogue import Found
from twinrig.drivers.dbc.keys import NumberKeys
from twinrig.files.errors import Problem
from twinrig.files.units import NO_DIMENSION, Quantity, parse_quantity

_ONE = Quantity(1.0, NO_DIMENSION, "1")


def measure_of(found: Found, unit: Quantity | None) -> Quantity:
    """What 1 of its scaled value is worth. A unit in the DBC that is not known counts as none."""
    try:
        return found.measure(NumberKeys.model_construct(signal=str(found), unit=unit), None)
    except Problem:
        return _ONE


def names_a_signal(found: Found, text: str) -> bool:
    return text not in found.names.values() and bool(re.fullmatch(r"[A-Za-z_]\w*(\.\w+)+", text))


def raw_constant(found: Found, text: str, unit: Quantity | None, *where: str | int) -> float:
    """From a quantity, a name in its value table, or raw bits in hexadecimal."""
    if text in found.names.values() or text.lower().startswith("0x") or not re.match(r"[-+\N{MINUS SIGN}.\d]", text):
        return found.raw_value(text, where)
    measure = measure_of(found, unit)
    try:
        given = parse_quantity(text)
    except Problem as problem:
        raise Problem(str(problem), *where) from None
    if measure.dimension == NO_DIMENSION != given.dimension:
        fix = (
            f"Write a bare number, or say what 1 of it is worth, as in {{value: {text}, unit: 0.1 {given.dimension}}}."
        )
        raise Problem(f"is {text}, but {found} has no known unit in the DBC. {fix}", *where)
    raw = found.unscaled(given.to(str(measure.dimension), *where) / measure.value)
    low, high = found.raw_range
    if not low - 0.5 < raw < high + 0.5:
        raise found.misfit(text, *where)
    return raw if found.signal.is_float else min(max(round(raw), low), high)
