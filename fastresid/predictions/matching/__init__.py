"""Pairs the records of several tables."""
