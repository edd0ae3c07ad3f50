"""Studies of a scenario over an envelope of simulated worlds."""
