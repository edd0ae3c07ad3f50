"""Array ports. The signal table holds only scalars, so an array is a series of fields `q[0]`, `q[1]` and so on."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

MAX_ELEMENTS = 1024
_Value = TypeVar("_Value")


def elements(name: str, size: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(size)]


def port_of(field: str) -> str:
    """Return the name of the array that a field belongs to, or else the field's own name."""
    return field.partition("[")[0]


def sizes_of(fields: Iterable[str]) -> dict[str, int]:
    """Return the size of each port, which is 0 for a scalar."""
    sizes: dict[str, int] = {}
    for field in fields:
        sizes[port_of(field)] = sizes.get(port_of(field), 0) + field.endswith("]")
    return sizes


def flattened(ports: Mapping[str, _Value | tuple[_Value, int]]) -> dict[str, _Value]:
    """Write out each port that is given as `(value, size)`."""
    fields: dict[str, _Value] = {}
    for name, port in ports.items():
        fields |= dict.fromkeys(elements(name, port[1]), port[0]) if isinstance(port, tuple) else {name: port}
    return fields
