"""The authority kernel, and the verification of effects."""
