"""Causal attention of each request's new tokens to its cache, paged or not, with or without forget gates."""
