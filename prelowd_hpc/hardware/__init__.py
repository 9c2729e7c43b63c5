"""Devices, GPUs and the process group of distributed training."""
