"""The built-in faults. `twinrig.sdk.fault` explains how to add one."""
