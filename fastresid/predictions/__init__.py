"""The verbs that take tables of predictions or simulations."""
