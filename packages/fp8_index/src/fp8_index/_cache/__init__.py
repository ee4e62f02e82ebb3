"""Quantising, and the paged cache."""
