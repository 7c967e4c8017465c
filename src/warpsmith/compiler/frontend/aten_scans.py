"""Rules for scans: each result is a reduction of the elements up to its own."""
