"""Measuring a machine: speed beside the baseline, and whether it is ready to train."""
