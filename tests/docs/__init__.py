"""The examples and names in the docs."""
