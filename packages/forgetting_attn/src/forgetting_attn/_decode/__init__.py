"""Attention of new tokens to a cache. `_common/attention/decode` has its kernels."""
