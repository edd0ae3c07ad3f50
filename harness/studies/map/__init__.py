"""`twinrig map`: the region of an envelope in which a policy is safe and useful."""
