"""Holds this release to what earlier ones wrote, said and named."""
