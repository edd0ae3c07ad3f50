"""`twinrig transfer`: where in the envelope simulation agrees with runs on a rig."""
