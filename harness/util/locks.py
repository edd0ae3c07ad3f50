"""File locks (`flock`) between processes. The kernel releases a lock when its holder dies.

Rig locks use `flock` directly, because they can be shared, and child processes inherit them with their descriptors.
"""

import fcntl


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """Take the lock without waiting, and return whether that succeeded."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(descriptor: int) -> bool:
    """Whether the file is locked exclusively through another descriptor."""
    if not try_lock(descriptor, shared=True):
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False
