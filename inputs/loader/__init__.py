"""Selects each batch's examples, and creates them in worker processes."""
