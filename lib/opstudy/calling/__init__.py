"""Call the user's code: build its inputs, prepare a variant, and read what a call returned and changed."""
