"""Commands that do not run a test as defined: doctor, lint, stop, replay and shrink."""
