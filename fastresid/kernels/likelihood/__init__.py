"""Integrals over a cluster's posterior: its likelihood, and the means that the checks rest on."""
