"""The criteria of the `transfer` profile, which the gate reports as eight questions."""
