"""Attention of new tokens to a paged cache. `_common/attention/decode` has its kernels."""
