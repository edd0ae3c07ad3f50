"""Parsing quantities with units."""

import math
import re

import pytest

from support.lab import ROOT
from twinrig.config.units import dimension_of, parse_quantity
from twinrig.util.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "unit", "value"),
    [
        ("20 ms", "s", 0.02),
        ("20ms", "s", 0.02),
        ("5 µs", "s", 5e-6),
        ("5 μs", "s", 5e-6),
        ("3000 rpm", "rad/s", 100 * math.pi),
        ("3000 RPM", "rad/s", 100 * math.pi),
        ("2 rev/s", "rad/s", 4 * math.pi),
        ("90°", "rad", math.pi / 2),
        ("36 km/h", "m/s", 10),
        ("0.4 Nm", "N*m", 0.4),
        ("0.4 N·m", "N*m", 0.4),
        ("0.4 N m", "N*m", 0.4),
        ("40 mNm/A", "N*m/A", 0.04),
        ("1e-4 kg*m²", "kg*m^2", 1e-4),
        ("1 N*m/(rad/s)", "N*m*s/rad", 1),
        ("\N{MINUS SIGN}5 %", "", -0.05),
        ("100 ppm", "", 1e-4),
        ("80 °C", "degC", 80),
        ("1 kHz", "Hz", 1000),
        ("20 1/s", "1/s", 20),
        ("20 /s", "1/s", 20),
        ("1e-4s", "s", 1e-4),
        ("\N{EN DASH}30 r/min", "rad/s", -math.pi),
        ("36 Km/h", "m/s", 10),
        ("0.4 N-m", "N*m", 0.4),
        ("40 mN.m/A", "N*m/A", 0.04),
        ("40 Ncm", "N*m", 0.4),
        ("135 gcm²", "kg*m^2", 1.35e-5),
        ("2 kg.m2", "kg*m^2", 2),
        ("80 \N{MASCULINE ORDINAL INDICATOR}C", "degC", 80),
    ],
)
def test_common_spellings_of_quantities_are_parsed(text, unit, value):
    assert parse_quantity(text).to(unit) == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize(
    ("text", "unit", "message"),
    [
        ("10 Hz", "rad/s", "differ by an angle"),
        ("10 rad/s", "Hz", "differ by an angle"),
        ("10", "s", "needs a unit"),
        ("1 rad", "", "no dimension"),
        ("0,5 s", "s", "ambiguous"),
        ("1 000 Hz", "Hz", "ambiguous"),
        ("1.000,5 s", "s", "ambiguous"),
        (",5 s", "s", "ambiguous"),
        ("1\N{RIGHT SINGLE QUOTATION MARK}000 Hz", "Hz", "ambiguous"),
        ("1:30", "s", "has a colon"),
        ("nan s", "s", "does not start with a number"),
        ("1e999 s", "s", "too large"),
        ("300 K", "degC", "in degC"),
        ("1 m**9**9**9", "m", "not known"),
        ("1 " + "a" * 50 + "!", "m", "not known"),
    ],
)
def test_an_ambiguous_or_invalid_quantity_is_refused(text, unit, message):
    with pytest.raises(ConfigError, match=message):
        parse_quantity(text).to(unit)


@pytest.mark.parametrize(
    ("row", "units"),
    [("Time", "s"), ("Speed", "rad/s m/s"), ("Torque", "N*m"), ("Inertia", "kg*m^2"), ("Temperature", "degC")],
)
def test_the_spellings_in_the_manual_are_known(row, units):
    (line,) = re.findall(rf"^\| {row} \|.*", (ROOT / "docs" / "files.md").read_text(), re.MULTILINE)
    assert set(map(dimension_of, re.findall("`(.+?)`", line))) == set(map(dimension_of, units.split()))
