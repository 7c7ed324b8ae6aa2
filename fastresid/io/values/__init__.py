"""What the cells of a table mean: numbers, labels and factors, and which records share a label."""
