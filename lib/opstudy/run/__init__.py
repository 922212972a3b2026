"""Execute notebooks, and store and render their runs."""
