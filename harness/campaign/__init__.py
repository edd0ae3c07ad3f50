"""Campaigns: unattended runs of many tests on several rigs, started with `twinrig nightly`.

A job is one test on one rig with one seed. A campaign run is one pass through all jobs; stored files call it a night.
It has one execution, and one more each time that it is resumed. An attempt is one start of a job.
"""
