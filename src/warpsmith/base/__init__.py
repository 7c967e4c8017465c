"""Errors, settings and the disk cache."""
