import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_strict():
    """A search warns when it cannot do as it was asked, so a test that does not expect that fails."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "leanlstm")
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
        yield
    torch.set_num_threads(threads)
