"""The one timer, the one comparator and the device catalogue."""
