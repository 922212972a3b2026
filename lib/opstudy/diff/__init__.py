"""Comparing stored runs: `opstudy diff` for two of them, and the page that sets several side by side.

`command.py` is the entry to the first. `comparing.py` gathers the conditions, `statuses.py` and `changes.py` of two
runs, `rule.py` says which changes count as slower, `gate.py` gives the outcome, and `view.py` puts it into words.
`machines.py` is the entry to the second.
"""
