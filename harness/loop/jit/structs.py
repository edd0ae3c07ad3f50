"""Classes that describe memory for compiled code. mypy checks their fields, and numba gets their numpy dtypes.

They are never instantiated: a value of such a type is a reference to memory that has the class's layout.
"""

import ctypes
import inspect
import typing
from functools import cache
from typing import Annotated, Any, ClassVar, Protocol, TypeVar

import numpy as np

_Item = TypeVar("_Item")


class Array(Protocol[_Item]):
    """An array of numbers, indexed without bounds checks."""

    def __getitem__(self, index: int, /) -> _Item: ...

    def __setitem__(self, index: int, value: _Item, /) -> None: ...


# A plain `int` or `float` field has 64 bits. For an array, write Annotated[Array[int], "u1", length].
Int32 = Annotated[int, "i4"]
Int16 = Annotated[int, "i2"]
Int8 = Annotated[int, "i1"]
Float32 = Annotated[float, "f4"]
_PLAIN_TYPES = {int: "i8", float: "f8", bool: "?"}


class Struct:
    """A C struct. The fields of its bases come first, from left to right, and then its own."""

    dtype: ClassVar[np.dtype[np.void]] = np.dtype([])
    field_types: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, align: bool = False) -> None:
        inherited = [base.field_types for base in cls.__bases__ if issubclass(base, Struct)]
        own = {name: hint for name, hint in inspect.get_annotations(cls).items() if not _is_class_variable(hint)}
        cls.field_types = {name: hint for fields in (*inherited, own) for name, hint in fields.items()}
        cls.dtype = np.dtype([(name, *cls._format_of(hint)) for name, hint in cls.field_types.items()], align=align)

    @classmethod
    def _format_of(cls, hint: Any) -> tuple[Any, ...]:
        if typing.get_origin(hint) is Annotated:
            return tuple(map(dtype_of, hint.__metadata__))
        return (_PLAIN_TYPES.get(hint) or hint.dtype,)


class Record(Struct):
    """A block's inputs, outputs, parameters or state. Each field is a float in a row of the signal table.

    A default is the initial value of a state field, which is otherwise 0. `Annotated[float, "rad/s"]` gives a unit.
    """

    @classmethod
    def _format_of(cls, hint: Any) -> tuple[Any, ...]:
        return ("f8",)


def names_of(struct: type[Struct]) -> tuple[str, ...]:
    """Return the names of the fields, in memory order."""
    return tuple(struct.field_types)


def units_of(record: type[Record]) -> dict[str, str]:
    """Return each field's unit, which is empty for a plain `float`."""
    return {name: "".join(typing.get_args(hint)[1:]) for name, hint in record.field_types.items()}


def first_values_of(record: type[Record]) -> dict[str, float]:
    """Return each field's initial value: its default, or 0."""
    return {name: float(getattr(record, name, 0.0)) for name in record.field_types}


def is_struct(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Struct)


def dtype_of(value: Any) -> Any:
    """Return a struct class's dtype, and any other value unchanged."""
    return value.dtype if is_struct(value) else value


def _is_class_variable(hint: Any) -> bool:
    return typing.get_origin(hint) is ClassVar


class _MixedStructure(ctypes.Structure):
    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except TypeError:  # compiled code truncates a float that is stored in an integer field
            super().__setattr__(name, int(value))


@cache
def c_type_of(dtype: np.dtype[Any]) -> Any:
    """Return a ctypes type with the same layout, through which Python can reach the fields by name."""
    if dtype.subdtype:
        return c_type_of(dtype.subdtype[0]) * dtype.shape[0]
    if dtype.fields is None:
        return np.ctypeslib.as_ctypes_type(dtype)
    fields, end = [], 0
    for name, (kind, offset, *_) in dtype.fields.items():
        fields += [(f"_before_{name}", ctypes.c_uint8 * (offset - end))] * (offset > end) + [(name, c_type_of(kind))]
        end = offset + kind.itemsize
    fields.append(("_tail", ctypes.c_uint8 * (dtype.itemsize - end)))
    has_only_floats = all(kind == np.float64 for kind, *_ in dtype.fields.values())
    base = ctypes.Structure if has_only_floats else _MixedStructure
    return type("Struct", (base,), {"_layout_": "ms", "_pack_": 1, "_fields_": fields})


StructType = TypeVar("StructType", bound=Struct)


def view(struct: type[StructType], buffer: Any, offset: int = 0) -> StructType:
    """Return the struct at an offset in a writable buffer, for use from Python."""
    return typing.cast(StructType, c_type_of(struct.dtype).from_buffer(buffer, offset))
