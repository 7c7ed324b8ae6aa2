"""Reads and writes tables with Arrow."""
