"""Attention whose rows share a bias for each pair of a query and a key."""
