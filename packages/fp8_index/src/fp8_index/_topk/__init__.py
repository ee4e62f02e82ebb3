"""Selecting the highest scores."""
