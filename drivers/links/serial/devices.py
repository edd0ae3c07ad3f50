"""Information about a serial channel (a path or a pyserial URL) that is available without opening it."""

import contextlib
import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from twinrig.sdk import Finding, Source

_PTY_MAJORS = range(136, 144)
_SLOW_LATENCY_TIMER_MS = 2
_USB_SERIAL_DEVICES = Path("/sys/bus/usb-serial/devices")
_WRAPPERS = ("alt", "spy")  # URLs that hold a path
NETWORK_SCHEMES = ("rfc2217", "socket")


def scheme_of(channel: str) -> str:
    """Return the URL scheme, which is empty for a path."""
    return channel.partition("://")[0].lower() if "://" in channel else ""


def local_path(channel: str) -> str | None:
    if scheme_of(channel) in _WRAPPERS:
        return channel.partition("://")[2].partition("?")[0]
    return None if scheme_of(channel) else channel


def port_name(channel: str) -> str:
    """Return a name for the physical port that is independent of any URL wrapper and options."""
    return local_path(channel) or (channel.partition("?")[0] if scheme_of(channel) in NETWORK_SCHEMES else channel)


def source_of(channel: str) -> Source:
    if scheme_of(channel) in NETWORK_SCHEMES:
        return "emulated" if is_loopback(urlsplit(channel).hostname or "localhost") else "hardware"
    return "emulated" if scheme_of(channel) == "loop" or is_pty(local_path(channel) or "") else "hardware"


def is_loopback(host: str) -> bool:
    """Whether the host is this computer. One that does not resolve counts too, as it is not known to be hardware."""
    try:
        addresses = [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        return True
    unmapped = (getattr(address, "ipv4_mapped", None) or address for address in addresses)
    return any(address.is_loopback or address.is_unspecified for address in unmapped)


def diagnose(channel: str) -> Iterator[Finding]:
    if device := local_path(channel):
        yield from diagnose_latency_timer(_USB_SERIAL_DEVICES / Path(device).resolve().name / "latency_timer")


def diagnose_latency_timer(timer: Path) -> Iterator[Finding]:
    if timer.is_file():
        milliseconds = int(timer.read_text())
        found = f"the USB-serial latency timer is {milliseconds} ms"
        if milliseconds < _SLOW_LATENCY_TIMER_MS:
            yield Finding("ok", "latency timer", found)
        else:
            yield Finding("warning", "latency timer", f"{found}; replies wait that long", f"echo 1 | sudo tee {timer}")


def is_pty(device: str) -> bool:
    with contextlib.suppress(OSError):
        status = os.stat(device)
        return stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) in _PTY_MAJORS
    return False


def describe_open_error(device: str, error: Exception) -> str:
    """Return the message, with its fix, for a port that failed to open."""
    code = getattr(error, "errno", None)
    if code == errno.ENOENT:
        present = sorted(str(path) for pattern in ("ttyACM*", "ttyUSB*") for path in Path("/dev").glob(pattern))
        listed = ", ".join(present) or "none"
        return f"{device} does not exist. Plug the adapter in, or correct `channel`. Present: {listed}."
    if code == errno.EACCES:
        return f"{device}: permission denied. Join its group (sudo usermod -aG dialout $USER), then log in again."
    if code == errno.EBUSY:
        return f"{device} is in use by another program. Find it with: sudo fuser -v {device}"
    return f"{device} cannot be opened as a serial port ({error}). Correct `channel`."


def other_users(channel: str) -> list[str]:
    """List the other processes that have the device open, as far as this user can see.

    The process that serves a pty is not listed, although it may hold both ends.
    """
    if not (device := local_path(channel)):
        return []
    target = os.path.realpath(device)
    serving = f"tty-index:\t{Path(target).name}\n" if is_pty(device) else None
    users = []
    for process in Path("/proc").glob("[0-9]*"):
        opened = dict(_descriptors_of(process))
        if target in opened.values() and process.name != str(os.getpid()):
            with contextlib.suppress(OSError):
                masters = [number for number, name in opened.items() if name.endswith("ptmx")]
                if not (serving and any(serving in (process / "fdinfo" / n).read_text() for n in masters)):
                    users.append(f"{(process / 'comm').read_text().strip()} (process {process.name})")
    return users


def _descriptors_of(process: Path) -> Iterator[tuple[str, str]]:
    """Yield each file descriptor of a process with its path. psutil's `open_files` would omit devices."""
    with contextlib.suppress(OSError):
        for number in os.listdir(process / "fd"):
            with contextlib.suppress(OSError):
                yield number, os.readlink(process / "fd" / number)
