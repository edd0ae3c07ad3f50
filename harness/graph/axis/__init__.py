"""The blocks around an axis's driver: commands, feedback, limits and the stop."""
