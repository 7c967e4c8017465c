"""What to store, how to tile, and which tiles to skip."""
