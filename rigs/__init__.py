"""Shipped rigs, usable by name."""

from pathlib import Path

DEMO_RIG = "emulated-odrive"
STARTER_RIGS = Path(__file__).with_name("starter")  # what `twinrig init` copies into a new project
