"""The two experiments on the method itself. Only `twinrig experiment` imports this package."""
