"""Rollouts, and their errors beside those of persistence."""
