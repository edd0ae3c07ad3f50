"""The models of stored analyses: calibrations, validations, tracks, maps, tunings and transfers."""
