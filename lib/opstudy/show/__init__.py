"""Plots, tables, sentences and pages. It measures nothing and decides nothing."""
