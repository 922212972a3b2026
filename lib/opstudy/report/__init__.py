"""Plots, findings, notebooks and HTML. Measures nothing."""
