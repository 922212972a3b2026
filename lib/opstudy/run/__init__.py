"""The commands: execute notebooks, store and render runs, and compare them."""
