"""Math text and PyTorch graphs, lowered to index expressions."""
