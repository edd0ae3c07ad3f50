"""General-purpose helpers that do not depend on rigs: errors, text, files and locks."""
