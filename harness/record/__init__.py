"""The run folder: its streams, its reader and its writer."""
