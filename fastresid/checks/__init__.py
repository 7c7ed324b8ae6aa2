"""The checks: what each measures, and the reference that it is judged against."""
