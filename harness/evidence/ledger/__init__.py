"""The Python interface of `twinrig explain`."""
