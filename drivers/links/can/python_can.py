"""The link for any python-can interface, through a bridge process, and the validation of its options.

Every python-can bus takes `**kwargs` and ignores a misspelt key. The valid keys are therefore read from the bus class's
source code, which works without the vendor's library and never loads it.
"""

import ast
import contextlib
import re
import socket
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from twinrig.drivers.links.bridge.process import start_bridge
from twinrig.drivers.links.bridge.relay import CanBusConfig
from twinrig.drivers.links.can.socketcan import CanLink, interface_source
from twinrig.drivers.links.serial import devices
from twinrig.sdk import ConfigError, Duration, Finding, OpenPort, Source, plugins, suggest

_BOOLEANS = {"true": True, "false": False}
_TYPE_DESCRIPTIONS = {"bool": "true or false", "int": "a whole number", "float": "a number"}
_INTEGER, _REAL = r"[-+]?(0|[1-9]\d*)|0[xX][0-9a-fA-F]+", r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?"

_OWN_NAME = "bridged"
_ON_SERIAL_PORTS = ("robotell", "seeedstudio", "serial", "slcan")
_WITHOUT_ADAPTER = ("udp_multicast", "virtual")
_FD_WITHOUT_A_KEY = ("slcan", "virtual")
# Keys that tell apart two adapters with the same channel.
_SELECTORS = ("address", "bus", "device", "device_id", "device_number", "host", "index", "serial", "unique_hardware_id")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "slcan": {"sleep_after_open": 0},  # the default of 2 s would delay the stop after a reconnection
}


def interfaces() -> dict[str, tuple[str, str]]:
    """Return the module and class of each python-can interface, including installed plug-ins."""
    from can.interfaces import BACKENDS

    return BACKENDS


@cache
def known_keys(interface: str) -> dict[str, str] | None:
    """Return each option of an interface with its type's name (or ""), or None if the source does not show them."""
    constructor = _find_constructor(*interfaces()[interface])
    if constructor is None:
        return None
    keys = dict.fromkeys(re.findall(r"kwargs(?:\.get\(|\.pop\(|\[)'(\w+)'", ast.unparse(constructor)), "")
    documented = re.findall(r":param (?:(\S+) )?(\w+):", ast.get_docstring(constructor) or "")
    keys |= {name: kind for kind, name in documented}
    for parameter in constructor.args.args[1:] + constructor.args.kwonlyargs:
        kind = ast.unparse(parameter.annotation) if parameter.annotation else keys.get(parameter.arg, "")
        keys[parameter.arg] = re.sub(r"^Optional\[(.*)\]$|^(.*) \| None$", r"\1\2", kind).replace(
            "typechecking.ChannelStr", "str"
        )
    return {"can_filters": ""} | {name: kind for name, kind in keys.items() if name[0] != "_" and name != "kwargs"}


def typed_options(interface: str, given: dict[str, Any], link_keys: list[str]) -> dict[str, Any]:
    """Check the options and convert them to the types that python-can expects. `link_keys` are also accepted."""
    known = known_keys(interface)
    for key in given:
        if known is not None and key not in known and key not in link_keys:
            raise ConfigError(f"is not a key of python-can's {interface}. {suggest(key, {*known, *link_keys})}", key)
    return {key: _convert(key, value, (known or {}).get(key, "")) for key, value in given.items()}


def _convert(key: str, given: Any, kind: str) -> Any:
    if given is None:
        raise ConfigError("is empty. Give it a value, or delete the key.", key)
    if kind == "str" and isinstance(given, str):
        return given
    value = _infer_type(given)
    fits = {"bool": (bool,), "int": (int,), "float": (int, float)}
    # Some flags are annotated as int.
    if kind in fits and type(value) not in fits[kind] and not (kind == "int" and isinstance(value, bool)):
        raise ConfigError(f"is {given}; python-can needs {_TYPE_DESCRIPTIONS[kind]} here, with no unit.", key)
    if kind.endswith("BusState") and value not in ("ACTIVE", "PASSIVE"):
        raise ConfigError(f"is {given}; it must be ACTIVE or PASSIVE.", key)
    if "BitTiming" in kind and not isinstance(value, dict):
        raise ConfigError("must hold the arguments of can.BitTiming or can.BitTimingFd, such as f_clock.", key)
    return value


def _infer_type(given: Any) -> Any:
    if isinstance(given, dict):
        return {key: _infer_type(value) for key, value in given.items()}
    if isinstance(given, list):
        return [_infer_type(item) for item in given]
    if not isinstance(given, str):
        return given
    if re.fullmatch(_INTEGER, given):
        return int(given, 0)
    return float(given) if re.fullmatch(_REAL, given) else _BOOLEANS.get(given.lower(), given)


def _find_constructor(module: str, name: str) -> ast.FunctionDef | None:
    """Return the syntax tree of a bus's `__init__`. Return None if it is not found, or if a base may add options."""
    with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):
        spec = find_spec(module)
        if not spec or not spec.origin:
            return None
        origin = Path(spec.origin)
        for path in sorted(origin.parent.glob("*.py")) if spec.submodule_search_locations else [origin]:
            source = path.read_text(encoding="utf-8")
            for node in ast.parse(source).body if f"class {name}(" in source else []:
                if isinstance(node, ast.ClassDef) and node.name == name:
                    is_plain = all(ast.unparse(base).endswith("BusABC") for base in node.bases)
                    methods = (item for item in node.body if isinstance(item, ast.FunctionDef))
                    return next((method for method in methods if method.name == "__init__" and is_plain), None)
    return None


class BridgedCan(CanLink):
    """An interface of python-can, such as pcan, kvaser or gs_usb. Keys that are not listed here are passed to it."""

    model_config = ConfigDict(extra="allow")

    via: str | None = Field(default=None, description="With `interface: bridged`, python-can's name for the interface.")
    stale_after: Duration = Field(
        default=0.05, description="The time after which a frame that is still waiting for the adapter is dropped."
    )

    @model_validator(mode="before")
    @classmethod
    def _check_interface(cls, given: Any) -> Any:
        """Check the interface first, since the other keys depend on it."""
        interface, via = given.get("interface"), given.get("via")
        if interface != _OWN_NAME:
            if interface not in interfaces():
                hint = suggest(str(interface), {*plugins("links"), *interfaces()})
                raise ConfigError(f"is {interface}, which neither twinrig nor python-can has. {hint}", "interface")
            if via is not None:
                raise ConfigError(f"is valid only with `interface: {_OWN_NAME}`. Delete it.", "via")
        elif not isinstance(via, str):
            raise ConfigError(f"is missing. Name an interface of python-can. {suggest('', interfaces())}", "via")
        elif via not in interfaces():
            raise ConfigError(f"is {via}, which python-can does not have. {suggest(via, interfaces())}", "via")
        return given

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self._options().get("receive_own_messages"):
            raise ConfigError("would make commands look like feedback. Delete it.", "receive_own_messages")
        known = known_keys(self._backend)
        if self.carries_fd and known and "fd" not in known and self._backend not in _FD_WITHOUT_A_KEY:
            key = "fd" if self.fd else "data_bitrate"
            raise ConfigError(f"is given, but python-can's {self._backend} has no CAN FD. Delete it.", key)
        return self

    @property
    def port_name(self) -> str | None:
        if not self.channel or self._backend == "socketcan":
            return self.channel
        if self._serial_channel:
            return devices.port_name(self._serial_channel)
        selectors = (f" {key}={value}" for key, value in sorted((self.model_extra or {}).items()) if key in _SELECTORS)
        return f"{self._backend} {self.channel}{''.join(selectors)}"

    def other_users(self) -> list[str]:
        return devices.other_users(self._serial_channel) if self._serial_channel else []

    def diagnose(self) -> Iterator[Finding]:
        if self._serial_channel:
            yield from devices.diagnose(self._serial_channel)

    def open(self) -> OpenPort:
        options = self._options()
        config: CanBusConfig = {
            "interface": self._backend,
            "channel": options.pop("channel"),
            "options": options,
            "stale_s": self.stale_after,
            # With a zero timeout, pyserial silently truncates a line. With any other, other libraries wait for the bus.
            "send_timeout_s": self.stale_after if self._serial_channel else 0,
        }
        fix = f"Plug the adapter in, install what python-can's {self._backend} needs, and check `channel`."
        bridge = start_bridge("can_relay", socket.SOCK_SEQPACKET, str(self.port_name), config, fix)
        return OpenPort(bridge.end.fileno(), self._source(bridge.description), bridge.close)

    @property
    def _backend(self) -> str:
        return self.via or self.interface

    @property
    def _serial_channel(self) -> str | None:
        """The serial port without its baud rate, or None if the interface is not on one."""
        channel = self.channel or ""
        is_serial = self._backend in _ON_SERIAL_PORTS or channel.startswith("/dev/")
        return channel.partition("@")[0] if is_serial else None

    def _options(self) -> dict[str, Any]:
        given = (self.model_extra or {}) | ({"channel": self.channel} if self.channel else {})
        options = _DEFAULTS.get(self._backend, {}) | {"bitrate": self.bitrate}
        if self.carries_fd or "fd" in (known_keys(self._backend) or {}):
            options["fd"] = self.carries_fd
        if self.data_bitrate:
            options["fd_bitrate" if self._backend == "nixnet" else "data_bitrate"] = self.data_bitrate
        return options | typed_options(self._backend, given, list(type(self).model_fields))

    def _source(self, description: str) -> Source:
        if self._serial_channel:
            return devices.source_of(self._serial_channel)
        if self._backend == "socketcan":
            return interface_source(str(self.channel))
        host = (self.model_extra or {}).get("host")
        is_virtual = "virtual" in description.lower() or str(self.channel).startswith(
            "vcan"
        )  # some vendors have virtual buses
        is_real = not (self._backend in _WITHOUT_ADAPTER or is_virtual or (host and devices.is_loopback(host)))
        return "hardware" if is_real else "emulated"
