"""The verbs that rest on the likelihood."""
