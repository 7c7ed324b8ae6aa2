"""Draws the README's picture. Run from the repository root: python docs/comparison.py"""

from fastresid.cli.nlme import theoph_comparison

theoph_comparison().plot("individuals", subjects=5).savefig("docs/comparison.png", dpi=130)
