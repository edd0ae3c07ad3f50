"""The graph of blocks for a scenario on a rig. Each feature's wiring is beside its blocks.

Start with `build.build_graph`. `pipeline.wire_tick` gives the order of the tick's steps.
"""
