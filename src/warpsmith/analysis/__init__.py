"""Why a program is slow, from timings and counted work."""
