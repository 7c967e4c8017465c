"""Derivation of one-pass folds from dependent reductions."""
