"""One cell's forward and backward pass: on our kernels, or in PyTorch's operators."""
