"""The figures and reports of compare, npde and vpc."""
