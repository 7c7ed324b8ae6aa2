"""The `check` verb: each check, the reference that it is judged against, and the figures."""
