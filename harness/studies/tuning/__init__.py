"""`twinrig tune`: optimisation of a policy's parameters over an envelope."""
