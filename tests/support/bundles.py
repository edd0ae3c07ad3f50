"""Reads and rewrites zip archives, for tests that tamper with a bundle."""

import warnings
import zipfile

from support.cli import twinrig as twinrig


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, members, *more, method=zipfile.ZIP_DEFLATED):
    """Write a zip archive. `more` are extra pairs of name and content, which may repeat a name."""
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(path, "w", method, compresslevel=9) as archive:
        for name, content in (*members.items(), *more):
            archive.writestr(name, content)
    return path
