"""Check and benchmark tensor operations."""
