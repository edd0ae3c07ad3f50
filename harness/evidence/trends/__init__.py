"""How figures move over nights."""
