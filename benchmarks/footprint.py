"""A process's use of memory, descriptors and threads, read from /proc."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Footprint:
    private_mb: float  # anonymous memory, which the kernel cannot reclaim
    shared_mb: float  # the pages of the ring buffers that have been touched
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid: int) -> "Footprint | None":
        """Return None if the process has ended."""
        try:
            status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
            private, shared = (int(status[key]) / 1024 for key in ("RssAnon", "RssShmem"))
            return cls(private, shared, len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]))
        except (OSError, KeyError):
            return None
