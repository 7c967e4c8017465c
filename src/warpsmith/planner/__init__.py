"""`optimize`: build plans, verify them, time them, choose."""
