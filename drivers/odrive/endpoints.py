"""ODrive's flat_endpoints.json, which lists the endpoint ids of one firmware version on one board."""

import difflib
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from twinrig.drivers.odrive.protocol import EMULATOR_PRODUCT_LINE
from twinrig.sdk import MAX_BYTES, ConfigError, DeviceError, read_text

# The types that fit the four value bytes of an SDO.
FORMATS = {
    "bool": "?",
    "uint8": "B",
    "int8": "b",
    "uint16": "H",
    "int16": "h",
    "uint32": "I",
    "int32": "i",
    "float": "f",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_VERSION = r"^\d{1,2}\.\d{1,3}\.\d{1,3}"


class Endpoint(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    id: Annotated[int, Field(ge=0, le=0xFFFF)]
    type: str
    access: str = "rw"  # older files omit it

    @property
    def size(self) -> int:
        return struct.calcsize(self._format)

    @property
    def _format(self) -> str:
        return f"<{FORMATS[self.type]}"

    def pack(self, text: str) -> bytes:
        if "w" not in self.access:
            raise ConfigError("is read-only. List it under `snapshot` instead.")
        try:
            value = (
                _BOOLEANS[text.lower()]
                if self.type == "bool"
                else float(text)
                if self.type == "float"
                else int(text, 0)
            )
            return struct.pack(self._format, value)
        except (KeyError, ValueError, OverflowError, struct.error):
            raise ConfigError(
                f"is {text}, which is not a {self.type}. Give a {self.type} in the drive's units."
            ) from None

    def unpack(self, data: bytes) -> str:
        (value,) = struct.unpack_from(self._format, data)
        return str(np.float32(value) if self.type == "float" else value).lower()


class _File(BaseModel):
    model_config = ConfigDict(defer_build=True)

    fw_version: Annotated[str, Field(pattern=f"{_VERSION}(-.*)?$")]
    hw_version: Annotated[str, Field(pattern=f"{_VERSION}$")]
    endpoints: dict[str, Endpoint]


@dataclass(frozen=True)
class Endpoints:
    firmware: str
    hardware: str
    by_name: dict[str, Endpoint]

    def find(self, name: str) -> Endpoint:
        if name not in self.by_name:
            close = difflib.get_close_matches(name, self.by_name, 1)
            fix = f"Did you mean {close[0]}?" if close else "Use a name from that file."
            raise ConfigError(f"names {name}, which is not in `endpoints`. {fix}")
        endpoint = self.by_name[name]
        if endpoint.type not in FORMATS:
            raise ConfigError(f"names {name}, a {endpoint.type}. Only numbers of up to 32 bits can be used.")
        return endpoint

    def check_device(self, firmware: str, hardware: tuple[int, int, int]) -> None:
        """Raise DeviceError unless the table is for this firmware and board.

        With the wrong ids, a write would change a different parameter, or call a function.
        """
        board = ".".join(map(str, hardware))
        first = int(hardware[0] == EMULATOR_PRODUCT_LINE)  # an emulator has a product line of its own
        if firmware != self.firmware or board.split(".")[first:] != self.hardware.split(".")[first:]:
            raise DeviceError(
                f"the drive runs firmware {firmware} on hardware {board}, but `endpoints` is for {self.firmware} on "
                f"{self.hardware}. Use the flat_endpoints.json of its firmware and board."
            )


def read_endpoints(path: Path) -> Endpoints:
    return _parse(read_text(path, MAX_BYTES).encode())


@lru_cache(maxsize=8)
def _parse(content: bytes) -> Endpoints:
    try:
        file = _File.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        detail = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        raise ConfigError(
            f"is not a flat_endpoints.json ({detail}). Use ODrive's file unmodified.", "endpoints"
        ) from None
    return Endpoints(file.fw_version.partition("-")[0], file.hw_version, file.endpoints)
