"""A file for each fault that is looked for."""
