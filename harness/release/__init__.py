"""The release review: its gate, its report and its signed bundle."""
