"""What the attention kernels of several packages share."""
