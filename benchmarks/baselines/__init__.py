"""A plain Python implementation of each driver's tick.

`python_tick(channel, job)` opens the port to the drive of the rig `emulated-NAME`, and returns one non-blocking tick.
It sends only the set-up that the drive needs. Unlike a run, it does not test the watchdog or restore settings.
Besides the drive's protocol, each tick does the work of `benchmarks.job`.
"""
