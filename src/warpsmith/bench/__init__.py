"""The benchmark: warpsmith beside its peers."""
