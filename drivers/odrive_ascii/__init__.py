"""ODrive controllers, over the ASCII protocol."""
