"""Finds a table's columns and observations."""
