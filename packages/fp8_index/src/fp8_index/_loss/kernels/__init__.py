"""The Triton kernels of the indexer's loss."""
