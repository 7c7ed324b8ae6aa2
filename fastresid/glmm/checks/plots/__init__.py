"""The figures of a checked model, the numbers behind them, and the report."""
