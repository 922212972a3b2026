"""Check and time variants in worker processes. Knows no particular operation, and draws nothing."""
