"""Plain records, shown as terminal text or JSON."""
