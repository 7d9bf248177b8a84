"""Residuals, predictive checks, smoothed paths, tail checks and dosing simulations."""
