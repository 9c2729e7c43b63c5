"""Discovering a PDE from trajectories, and lifting it to more dimensions."""
