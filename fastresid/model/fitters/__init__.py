"""Turns the fits of Python packages into a model and records. None of those packages is imported."""
