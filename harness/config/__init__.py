"""Reading of configuration: YAML, units, expressions, plug-ins and the user's Python files."""
