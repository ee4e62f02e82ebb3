"""Attention of one new token to a cache."""
