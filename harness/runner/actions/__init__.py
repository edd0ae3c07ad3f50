"""A rig's actions: external commands, SCPI lines and holding brakes."""
