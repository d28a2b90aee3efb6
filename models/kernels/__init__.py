"""Optimized implementations of parts of the model. The plain model is their reference."""
