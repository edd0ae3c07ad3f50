"""Array ports. The signal table holds only scalars, so an array is a series of fields `q[0]`, `q[1]` and so on."""

from collections.abc import Iterable, Mapping

MAX_ELEMENTS = 1024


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


def flattened(ports: Mapping[str, str | tuple[str | tuple[str, ...], int]]) -> dict[str, str]:
    """Write out each port that is given as `(unit, size)`, or with a tuple of one unit for each element."""
    fields: dict[str, str] = {}
    for name, port in ports.items():
        if isinstance(port, str):
            fields[name] = port
        else:
            units, size = port
            fields |= zip(elements(name, size), [units] * size if isinstance(units, str) else units, strict=True)
    return fields
