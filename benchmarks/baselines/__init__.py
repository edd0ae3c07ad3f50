"""What one would write in Python for each driver.

`python_tick(channel, job)` opens the port to the drive of the rig `emulated-NAME`, and returns one non-blocking tick.
It sends only what that drive needs before it will turn: unlike a run, it proves no watchdog and restores no setting.
Beside the drive's protocol, each tick does the work of `benchmarks.job`.
"""
