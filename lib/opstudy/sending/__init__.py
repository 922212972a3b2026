"""Pickle functions and their data, so that another process gets them as the caller has them."""
