"""A whole model's forward pass as one Python file that needs only PyTorch and Triton."""
