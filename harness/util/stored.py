"""The base of the pydantic models of all that twinrig stores as JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from twinrig.util.documents import plain, read_stored, stamped, write_stored
from twinrig.util.errors import FileError


class Stored(BaseModel):
    """Part of a stored document. Fields that were never set are not written, and unknown ones are kept.

    JSON has no NaN or infinity, so a number that may not be finite is declared as `float | None`.
    """

    model_config = ConfigDict(extra="allow", defer_build=True)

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
        return dict(plain(self.model_dump(exclude_unset=True, by_alias=True)))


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
