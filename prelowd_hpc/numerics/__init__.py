"""Grids and boundary conditions, spectral derivatives and time integrators."""
