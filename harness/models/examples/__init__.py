"""The worlds and policies of the shipped studies."""
