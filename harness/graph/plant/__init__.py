"""The wiring of a rig's plant: its actuators, its real joints, its prediction, and its link between processes."""
