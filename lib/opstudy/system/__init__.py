"""The machine: its devices, files and processes, and the removal of what is private to it."""
