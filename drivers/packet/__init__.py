"""A drive with its own binary serial protocol, described in the rig."""
