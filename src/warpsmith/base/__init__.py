"""Errors, settings, the disk cache and NVRTC."""
