"""Monte Carlo studies of a scenario over an envelope of operating conditions."""
