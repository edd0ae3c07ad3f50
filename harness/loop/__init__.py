"""The compiled tick and the block interface. Of the rest of twinrig, this package imports only `util`.

A `Program` is a list of steps, each of which runs a `Block` on rows of one signal table. Building it gives an
`Instance`, whose memory the tick and Python share. The table has one column, or lane, for each episode: one in a
normal run, and many in a batch simulation.
"""
