"""Compiling blocks with numba, caching the object code, and loading it."""
