"""Appending keys and values to caches, for the integrations."""
