"""A bridge: a process that relays a port which the tick cannot use directly."""
