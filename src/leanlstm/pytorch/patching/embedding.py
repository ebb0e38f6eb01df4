"""Looks up an embedding's rows without PyTorch's dispatcher, which takes half as long as a small LSTM does."""

from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from leanlstm.pytorch import compat
from leanlstm.pytorch.compat import any_mode, compile_hook
from leanlstm.pytorch.obstacles import tensor_obstacle
from leanlstm.pytorch.patching.classes import Slipped
from leanlstm.runtime import look_up

HAS_READ_ONLY_POINTER = hasattr(Tensor, "const_data_ptr")


class FastEmbedding(Slipped, nn.Embedding):
    """It reads the module's own weight in every call, so nothing can go stale."""

    def forward(self, input: Any) -> Any:
        if is_dynamo_compiling() or compile_hook() is not None:
            return super().forward(input)
        weight = compat.parameters(self).get("weight")
        if (
            weight is not None
            and HAS_READ_ONLY_POINTER
            and type(input) is Tensor
            and self.max_norm is None
            and not (is_grad_enabled() or any_mode() or tensor_obstacle((weight,)))
            and not weight.is_neg()
            and (rows := look_up(input, weight)) is not None
        ):
            return rows
        return super().forward(input)
