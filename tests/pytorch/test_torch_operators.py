"""Each of PyTorch's operators that a Model or an ONNX file takes is right, also at other sizes than the sample's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_operators import OPERATORS

import leanlstm
from leanlstm.pytorch.capture.whole import Capture
from leanlstm.runtime import PackedGraph


class Applying(nn.Module):
    def __init__(self, operators):
        super().__init__()
        self.gru, self.operators = nn.GRU(3, 6, batch_first=True), operators

    def forward(self, x, ids):
        return self.operators(self.gru(x)[0], ids)


def call_of(batch, steps):
    return {"x": torch.randn(batch, steps, 3), "ids": torch.randint(6, (batch, steps))}


def assert_right(module, run):
    for size in (1, 1), (2, 2), (4, 9), (5, 1), (1, 12):
        call = call_of(*size)
        try:
            expected = [each for each in torch.utils._pytree.tree_leaves(module(**call)) if each is not None]
        except RuntimeError:  # such as a window that is longer than the input
            continue
        for found, right in zip(run({key: each.numpy() for key, each in call.items()}), expected, strict=True):
            np.testing.assert_allclose(found, right.detach(), 1e-3, 1e-4, strict=True)


EXPORTED_BY_PYTORCH = {"windows", "convolve", "depthwise", "pool_sum", "pool_largest", "fourier", "atan2"}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_in_the_engine_and_in_onnx(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    from leanlstm.formats.onnx.protos import serialised
    from leanlstm.formats.onnx.writer import model_of, standard_layer

    torch.manual_seed(0)
    module = Applying(OPERATORS[name]).eval()
    graph = Capture(module, call_of(1, 7)).for_engine(thorough=False)
    assert_right(module, PackedGraph.of(graph).run)
    if all(node.op not in EXPORTED_BY_PYTORCH for node in graph.body.walk()):
        session = onnxruntime.InferenceSession(serialised(model_of(graph, standard_layer)))
        assert_right(
            module, lambda feeds: session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
        )


def test_what_the_engine_lacks_is_exported_by_pytorch(tmp_path, capfd):
    onnxruntime = pytest.importorskip("onnxruntime")
    conv, path = nn.ConvTranspose1d(6, 2, 3, 2), tmp_path / "model.onnx"
    module = Applying(lambda y, ids: (conv(y.cumsum(1).atan().mT), (ids > 2).cumsum(1), y[ids > 2])).eval()
    leanlstm.export_onnx(module, path, call_of(1, 7))
    assert capfd.readouterr() == ("", "")
    assert_right(module, lambda feeds: onnxruntime.InferenceSession(path).run(None, feeds))
