"""The outer integral, over the random effects, and the sum over subjects."""
