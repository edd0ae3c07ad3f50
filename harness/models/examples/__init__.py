"""The worlds and policies of the example studies."""
