"""Search for an input that breaks a variant, by varying the user's own. `search.py` is the place to start."""
