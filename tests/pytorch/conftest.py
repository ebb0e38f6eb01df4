import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_strict():
    """Falling back to PyTorch's operators warns, so a test that does not expect it fails."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "leanlstm")
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
        yield
