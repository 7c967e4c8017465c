"""The ladders: one operation in hand-written CUDA C++, made faster one idea at a time."""
