"""A PyTorch model as a graph, by torch.export. `whole.py` is the way in, and only `to_onnx.py` imports onnx."""
