"""The code of the advi study that is too long for a cell. `steps` runs where PyMC is installed."""
