"""Prints a nest of windows as CUDA C++, in which each thread keeps its windows in registers."""
