"""Attention over whole sequences, and its gradients."""
