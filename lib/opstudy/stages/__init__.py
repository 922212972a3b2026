"""The two stages of a comparison, checking and then timing, each run in processes of its own."""
