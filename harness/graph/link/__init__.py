"""The host's end of each link, and the rest-bus simulation."""
