"""Integrates each record over its cluster's posterior, given other records."""
