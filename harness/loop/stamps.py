"""When a frame really came or left, where its port can tell. Faults know only the tick's time."""

import socket
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.loop.frames import DATA_OFFSET

SO_TIMESTAMPNS = 35
STAMP_RESOLUTION_NS = 10_000  # of carrying a stamp from the kernel's clock to the rig's
# It lies in a frame's padding, and counts from its `time_ns`; 0 is none. Only a port of datagrams writes it, and other
# links leave there whatever the slot held before.
STAMP = np.dtype([("after_s", "f4")])
STAMP_OFFSET = DATA_OFFSET - STAMP.itemsize


def ask_for_stamps(descriptor: int) -> None:
    """Before the tick first reads the socket."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        borrowed.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    finally:
        borrowed.detach()


def stamps_s(frames: NDArray[Any]) -> NDArray[np.float64]:
    """On the rig's clock; NaN for a frame that has none."""
    after_s = np.ascontiguousarray(frames["padding"]).view(np.float32).ravel()
    return np.where(after_s != 0, frames["time_ns"] / 1e9 + after_s, np.nan)
