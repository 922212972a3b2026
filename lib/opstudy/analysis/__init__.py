"""Intervals, verdicts, what to recommend, and changes between runs. It reads stored tables and draws nothing."""
