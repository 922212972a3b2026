"""Comparing stored runs: `opstudy diff` for two of them, and the page that sets several side by side."""
