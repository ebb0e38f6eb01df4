"""Makes a trained LSTM run many times faster on a CPU, without losing accuracy."""
