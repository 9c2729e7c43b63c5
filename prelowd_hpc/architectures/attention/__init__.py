"""A factorized axial-attention operator."""
