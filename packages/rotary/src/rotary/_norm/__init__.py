"""An RMSNorm fused with the rotation."""
