"""The fused softmax, and its gradients."""
