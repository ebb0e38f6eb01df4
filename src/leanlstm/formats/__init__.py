"""The files of other frameworks: ONNX in and out, and Keras in."""
