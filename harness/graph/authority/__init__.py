"""The authority monitor, and the verification of effects."""
