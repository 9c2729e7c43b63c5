"""Measuring a machine: its speed against a baseline, and whether it is ready to train.

The baseline is the textbook implementation of the same model: eager PyTorch in fp32, with FFTs and a plain loop.
"""
