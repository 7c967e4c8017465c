"""The `hopper` emitter: tile loops as a warp-specialised, persistent Gluon kernel."""
