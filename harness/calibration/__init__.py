"""System identification of a twin: Bayesian calibration, validation, parameter tracking and experiment design."""
