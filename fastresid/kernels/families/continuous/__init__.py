"""Families of continuous outcomes, some with point masses."""
