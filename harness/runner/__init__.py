"""Executes one run. `session.execute` is the entry, and `Sequencer.run` shows the order of its steps."""
