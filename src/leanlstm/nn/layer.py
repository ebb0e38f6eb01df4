"""The trainable layer."""

from typing import Any

from leanlstm.adapters.pytorch.factored import FactoredLSTM, reshape
from leanlstm.nn.ranks import check_rank, shrunk_by


class LSTM(FactoredLSTM):
    """A torch.nn.LSTM, with its arguments and behaviour, whose matrices may be of low rank.

    >>> layer = LSTM(128, 256, 2, rank=32)
    >>> y, (h, c) = layer(x)

    `load_state_dict` adopts the ranks that it finds, so make the optimiser after loading.

    Args:
        rank: every matrix that this rank makes smaller is held as two factors, such as `weight_hh_l0_up` and
            `weight_hh_l0_down`, and `weight_hh_l0` reads as their product. Without it, the state dict is PyTorch's.

    Raises:
        ValueError: if the rank makes no matrix smaller.
    """

    def __init__(self, input_size: int, hidden_size: int, *arguments: Any, rank: int | None = None, **options: Any):
        super().__init__(input_size, hidden_size, *arguments, **options)
        if rank is not None:
            rank = check_rank([self], rank)
            for name in shrunk_by(self, rank):
                reshape(self, name, rank)
            self.reset_parameters()
