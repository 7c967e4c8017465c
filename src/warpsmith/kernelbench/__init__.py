"""KernelBench (arXiv 2502.10517): problems, run folders, the judge, scores and generation."""
