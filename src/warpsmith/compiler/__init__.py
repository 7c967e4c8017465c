"""From math text or PyTorch to fused kernels."""
