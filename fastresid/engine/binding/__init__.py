"""Binds a model to the columns of a batch of records."""
