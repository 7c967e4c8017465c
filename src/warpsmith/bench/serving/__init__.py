"""The serving study: time to first token against the cores that feed the GPU."""
