"""An FMU's model description: its binary, its variables and their units."""

import platform
import re
import zipfile
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from twinrig.config.document import suggest
from twinrig.config.units import Dimension, dimension_of, parse_unit
from twinrig.models.foreign.fmu_native import Encoding, Variable
from twinrig.util.archives import MAX_EXPANDED_BYTES, MAX_MEMBERS
from twinrig.util.errors import ConfigError
from twinrig.util.text import show_size

MAX_DESCRIPTION_BYTES = 512 * 2**20
_ZERO_CELSIUS_K = 273.15
_MAX_SUGGESTED = 20
# For each FMI version and type: the accessor's name, the encoding, and the size in bytes.
_TYPES: dict[int, dict[str, tuple[str, Encoding, int]]] = {
    2: {
        "Real": ("Real", Encoding.FLOAT, 8),
        "Integer": ("Integer", Encoding.SIGNED, 4),
        "Enumeration": ("Integer", Encoding.SIGNED, 4),
        "Boolean": ("Boolean", Encoding.BOOLEAN, 4),
    },
    3: {
        **{f"Float{bits}": (f"Float{bits}", Encoding.FLOAT, bits // 8) for bits in (32, 64)},
        **{f"Int{bits}": (f"Int{bits}", Encoding.SIGNED, bits // 8) for bits in (8, 16, 32, 64)},
        **{f"UInt{bits}": (f"UInt{bits}", Encoding.UNSIGNED, bits // 8) for bits in (8, 16, 32, 64)},
        "Enumeration": ("Int64", Encoding.SIGNED, 8),
        "Boolean": ("Boolean", Encoding.BOOLEAN, 1),
    },
}


class Description:
    def __init__(self, path: Path) -> None:
        try:
            from fmpy import read_model_description
        except ImportError as error:
            raise ConfigError("is fmu, which needs FMPy. Install it: pip install 'twinrig[fmu]'.", "kind") from error
        try:
            members = _members(path)
            # Exporters often break the schema in ways that do not matter here.
            model = read_model_description(str(path), validate=False)
        except Exception as error:  # FMPy raises plain `Exception`
            raise ConfigError(f"is {path.name}, which cannot be read as an FMU: {error}", "file") from error
        self.version = int(model.fmiVersion.partition(".")[0])
        if self.version not in _TYPES or model.coSimulation is None:
            raise ConfigError(f"is {path.name}. Export it again, for co-simulation under FMI 2 or 3.", "file")
        self.token: str = model.guid
        self.binary = _binary(model.coSimulation.modelIdentifier, members, path.name)
        self._variables = {variable.name: variable for variable in model.modelVariables}
        self._base_units = {unit.name: unit.baseUnit for unit in model.unitDefinitions}

    def input(self, name: str, unit: str, *where: str) -> Variable:
        inputs = [known for known, variable in self._variables.items() if variable.causality == "input"]
        return self._variable(name, inputs, "inputs", dimension_of(unit), where)

    def output(self, name: str, unit: str, *where: str) -> Variable:
        readable = [known for known, variable in self._variables.items() if variable.causality != "input"]
        return self._variable(name, readable, "outputs and local variables", dimension_of(unit), where)

    def start(self, name: str, value: float, dimension: Dimension, *where: str) -> tuple[Variable, float]:
        """Return a settable variable, and its start value converted to the FMU's unit."""
        settable = [
            known
            for known, variable in self._variables.items()
            if variable.start is not None
            and variable.variability != "constant"
            and variable.causality != "structuralParameter"
        ]
        variable = self._variable(name, settable, "variables with a start value", dimension, where)
        value = (value - variable.offset) / variable.factor
        if variable.encoding != Encoding.FLOAT:
            span = 2 if variable.encoding == Encoding.BOOLEAN else 256**variable.size_bytes
            lowest = -span // 2 if variable.encoding == Encoding.SIGNED else 0
            if value != round(value) or not lowest <= value < lowest + span:
                raise ConfigError(
                    f"is {value:g}; it must be a whole number from {lowest} to {lowest + span - 1}.", *where
                )
        return variable, value

    def _variable(
        self, name: str, known: list[str], category: str, expected: Dimension, where: tuple[str, ...]
    ) -> Variable:
        if name not in known:
            hint = suggest(name, known)
            if len(known) > _MAX_SUGGESTED and hint.startswith("Known"):
                hint = "`fmpy info` lists them."
            raise ConfigError(f"names {name}, which is not among the FMU's {category}. {hint}", *where)
        found = self._variables[name]
        if found.type not in _TYPES[self.version] or found.dimensions:
            raise ConfigError(f"names {name}, which is not a single number or Boolean in the FMU.", *where)
        variable = Variable(name, found.valueReference, *_TYPES[self.version][found.type])
        unit = found.unit or (found.declaredType and found.declaredType.unit)
        conversion = _conversion(unit, self._base_units.get(unit)) if unit else None
        if conversion is None:
            return variable
        dimension, factor, offset = conversion
        if dimension != expected:
            raise ConfigError(f"is in {str(expected) or 'no unit'}, but the FMU has {name} in {unit}.", *where)
        is_difference = found.relativeQuantity or (found.declaredType and found.declaredType.relativeQuantity)
        return replace(variable, factor=factor, offset=0.0 if is_difference else offset)


def describe(path: Path) -> Description:
    status = path.stat()
    return _cached_description(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=4)
def _cached_description(path: Path, _modified_ns: int, _size_bytes: int) -> Description:
    return Description(path)


def _members(path: Path) -> list[str]:
    """List the archive within the size limits. The compression ratio is not limited: a binary may be mostly zeros."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if len(members) > MAX_MEMBERS:
        raise ValueError(f"it has {len(members)} members, and may have {MAX_MEMBERS}.")
    if sum(member.file_size for member in members) > MAX_EXPANDED_BYTES:
        raise ValueError(f"it would expand to over {show_size(MAX_EXPANDED_BYTES)}, the most that an FMU may hold.")
    if any(m.filename == "modelDescription.xml" and m.file_size > MAX_DESCRIPTION_BYTES for m in members):
        raise ValueError(f"its modelDescription.xml is larger than {show_size(MAX_DESCRIPTION_BYTES)}.")
    return [member.filename for member in members]


def _binary(identifier: str, members: list[str], name: str) -> str:
    folders = [f"{platform.machine()}-linux", "linux64"]  # as FMI 3 and FMI 2 name them
    for folder in folders:
        if (binary := f"binaries/{folder}/{identifier}.so") in members:
            return binary
    present = sorted({member.split("/")[1] for member in members if re.match("binaries/.+/.", member)})
    problem = f"is {name}, which has no binary for {' or '.join(folders)}; it has {', '.join(present) or 'none'}."
    raise ConfigError(f"{problem} Export it for Linux, or build its sources with `fmpy compile`.", "file")


def _conversion(unit: str, base: Any) -> tuple[Dimension, float, float] | None:
    """Return an FMU unit's dimension, factor and offset, from its definition or its name. Return None if unknown."""
    named = _conversion_by_name(unit)
    if base is None:
        return named
    dimension = Dimension(tuple(map(float, (base.kg, base.m, base.s, base.A, base.K, base.rad))))
    # FMI lets a definition leave out the radian, which the name then supplies.
    if named and not base.rad and named[0].exponents[:-1] == dimension.exponents[:-1]:
        dimension = named[0]
    return dimension, base.factor, base.offset - (_ZERO_CELSIUS_K if dimension == dimension_of("degC") else 0.0)


def _conversion_by_name(unit: str) -> tuple[Dimension, float, float] | None:
    if unit == "K":
        return dimension_of("degC"), 1.0, -_ZERO_CELSIUS_K
    spelt = re.sub(r"(?<=[A-Za-z])(-?\d)", r"^\1", unit).replace(".", "*")  # Modelica writes kg.m2
    try:
        factor, dimension = parse_unit("" if unit == "1" else spelt)
    except ConfigError:
        return None
    return dimension, factor, 0.0
