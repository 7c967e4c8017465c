"""The PROGRAM loader and the built-in examples."""
