"""Estimates, their uncertainty, and comparisons of fits."""
