"""PyTorch profiler traces, read into compact columns."""
