"""Jitted code only."""
