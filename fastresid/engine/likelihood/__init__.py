"""The marginal likelihood of groups of records, and its maximum."""
