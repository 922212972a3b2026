"""Decide whether a variant is right. This package knows nothing of processes or of timing."""
