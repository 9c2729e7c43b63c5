"""The user's own data files: recognising their layouts, reading them block by block, checking and importing them."""
