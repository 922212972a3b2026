"""The machine: its devices, files and processes, and what must not be said of it."""
