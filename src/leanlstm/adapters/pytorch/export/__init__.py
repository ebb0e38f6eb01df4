"""A PyTorch model as standard ONNX. Importing `tracing` imports onnx."""
