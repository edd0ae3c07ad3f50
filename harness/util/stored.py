"""The base of the pydantic models of all that twinrig stores as JSON."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from twinrig.util.documents import plain, read_stored, stamped, write_stored
from twinrig.util.errors import FileError

# A number that is stored as null if it is not finite, and is then read back as NaN.
Number = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


def stored_as(key: str, default: Any = ...) -> Any:
    """Declare a field whose JSON key differs from its name in the code."""
    return Field(default, validation_alias=key, serialization_alias=key)


class Stored(BaseModel):
    """Part of a stored document. Fields that were never set are not written, and unknown ones are kept.

    JSON has no NaN or infinity, so a number that may not be finite is declared as `Number` or `float | None`.
    """

    model_config = ConfigDict(extra="allow", defer_build=True, populate_by_name=True)

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """Build it exactly as it would be read back: numpy values become lists, and non-finite numbers None."""
        return cls.model_validate(plain(fields))

    @classmethod
    def parse(cls, content: Mapping[str, Any], path: Path) -> Self:
        """Validate JSON that was read from `path`. Raises FileError, which names the first wrong key."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise FileError(f"{path}: is damaged at {key}: {first['msg']}. Restore it, or make it again.") from None

    def to_json(self) -> dict[str, Any]:
        """Return it as plain data that strict JSON can hold."""
        return dict(plain(self.model_dump(mode="json", exclude_unset=True, by_alias=True)))


class StoredDocument(Stored):
    """A whole file, which states its kind and its format."""

    KIND: ClassVar[str]

    format: int
    kind: str
    created: str

    @classmethod
    def create(cls, **fields: Any) -> Self:
        return cls.model_validate(stamped(cls.KIND, fields))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises FileError unless the file is a whole document of this kind, in a format that this release reads."""
        return cls.parse(read_stored(path, cls.KIND), path)

    def write(self, path: Path) -> Path:
        return write_stored(path, self.to_json())
