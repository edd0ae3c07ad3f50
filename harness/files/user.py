"""Who is running twinrig."""

import getpass
import os


def user_name() -> str:
    """In a container a user may have none."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"
