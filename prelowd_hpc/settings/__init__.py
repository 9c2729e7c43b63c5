"""From YAML or a dict to validated settings, with messages that name the line of a mistake."""
