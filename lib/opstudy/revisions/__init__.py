"""`Variant(revision=...)`: run a function as it stood at a git revision."""
