"""The built-in metrics, a file each. `measure` maps a prediction and the truth to an error for each channel."""
