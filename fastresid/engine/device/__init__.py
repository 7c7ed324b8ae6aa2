"""Compiles kernels, and runs them on a CPU or GPU."""
