"""Array operations that heads use: box geometry, RoIAlign and resampling."""
