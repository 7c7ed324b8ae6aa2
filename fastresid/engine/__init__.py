"""Binds a model to columns, cuts records into blocks and runs the kernels."""
