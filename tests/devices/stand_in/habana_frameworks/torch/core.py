"""Importing this is what gives torch its hpu, in lazy mode."""
