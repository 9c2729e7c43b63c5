"""The built-in PDEs, a file each, with their initial conditions and the pseudo-spectral solver."""
