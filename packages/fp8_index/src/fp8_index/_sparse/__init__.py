"""Attention to the keys that the indexer selected."""
