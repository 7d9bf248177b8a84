"""Sampling schedules: expected information, simulate-and-refit studies and optimal times."""
