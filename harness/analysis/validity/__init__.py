"""The conditions under which a test took place."""
