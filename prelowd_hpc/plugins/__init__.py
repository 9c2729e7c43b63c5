"""What is known of an architecture, method, equation or metric without running it. Nothing here imports torch."""
