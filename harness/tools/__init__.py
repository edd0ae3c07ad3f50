"""The commands that work on a rig or a file without a test: doctor, lint and stop."""
