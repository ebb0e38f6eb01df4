"""The training loop, and what `fit` and the search's fine-tuning build on it."""
