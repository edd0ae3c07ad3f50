"""Helpers that the tests share."""

import os

# Idle BLAS threads spin. As in the `twinrig` command, this must be set before numpy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
