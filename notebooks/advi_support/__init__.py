"""The code of the advi study that is too long for a cell. Most of it runs where PyMC is installed."""
