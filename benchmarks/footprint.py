"""What a process holds, as Linux tells it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Footprint:
    own_mb: float  # anonymous memory, which only the process can give back
    shared_mb: float  # the rings, whose pages count once they have been touched
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid: int) -> "Footprint | None":
        """None once the process has ended."""
        try:
            status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
            own, shared = (int(status[key]) / 1024 for key in ("RssAnon", "RssShmem"))
            return cls(own, shared, len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]))
        except (OSError, KeyError):
            return None
