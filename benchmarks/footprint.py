"""What a process holds, as Linux tells it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Footprint:
    own_mb: float  # anonymous memory, which only the process can give back
    shared_mb: float  # the rings, whose pages count once they have been touched
    mapped_mb: float  # of files, which the kernel takes back when it needs the room
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid: int) -> "Footprint | None":
        """None once the process has ended."""
        try:
            status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
            own, shared, mapped = (int(status[key]) / 1024 for key in ("RssAnon", "RssShmem", "RssFile"))
            return cls(own, shared, mapped, len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]))
        except (OSError, KeyError):
            return None
