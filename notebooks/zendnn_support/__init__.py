"""The code of the zendnn study that is too long for a cell. Workers import it too."""
