"""The verbs that take records and a fitted model."""
