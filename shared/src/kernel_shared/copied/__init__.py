"""Run-time code that every package carries a copy of, as `_common`, so that each one stands alone."""
