"""Families of whole-number outcomes."""
