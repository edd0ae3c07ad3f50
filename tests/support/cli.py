"""Runs the `twinrig` command in the test's process."""

from typer.testing import CliRunner

from twinrig.cli import app


def twinrig(*words):
    return CliRunner().invoke(app, [str(word) for word in words])
