"""The Python interface of `twinrig gate`."""
