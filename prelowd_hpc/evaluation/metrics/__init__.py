"""The built-in metrics, a file each: from two (batch, channels, *grid) to (batch, channels)."""
