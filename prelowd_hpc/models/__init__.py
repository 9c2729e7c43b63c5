"""The neural operators: their weights, the fast forward pass, its FFT reference, transfer and model files."""
