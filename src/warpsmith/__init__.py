"""Plain PyTorch or math in, verified fused GPU kernels out."""
