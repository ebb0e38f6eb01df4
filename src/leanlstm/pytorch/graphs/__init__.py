"""A graph as a PyTorch module, so that it has gradients."""
