"""The documented Python interface to release evidence. Its functions return what the commands' `--json` prints."""
