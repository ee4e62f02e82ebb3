"""What the two attention packages share."""
