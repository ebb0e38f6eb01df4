import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_strict():
    """A warning of ours, such as for a fall back to PyTorch's operators, fails a test that does not expect it."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "leanlstm")
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
        yield
