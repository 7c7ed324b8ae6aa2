"""Simulation studies: one part for each file of records, and the merge that accounts for every replicate."""
