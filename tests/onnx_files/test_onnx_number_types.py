"""Files that compute in float16, and files that were quantised already."""

import numpy as np
import pytest
from graph_cases import Drawn, matrix, tagger, tagger_feeds
from onnx import TensorProto
from onnx_cases import assert_same, noise, saved, stock, value, weights
from onnxruntime import quantization

import leanlstm


def in_float16():
    g, half = Drawn(), TensorProto.FLOAT16
    given = [each.astype(np.float16) for each in weights(hidden=32, inputs=8).values()]
    y = g("LSTM", "x", *given, hidden_size=32, outputs=["states"])
    g("MatMul", y, matrix(32, 4).astype(np.float16), outputs=["y"])
    return g.model([value("x", [None, 1, 8], half)], [value(name, [None] * 4, half) for name in ("y", "states")])


def test_a_session_of_a_float16_file_keeps_its_types(tmp_path):
    path, feeds = saved(in_float16(), tmp_path), {"x": noise(5, 1, 8).astype(np.float16)}
    leanlstm.save(leanlstm.accelerate(path, include="*"), tmp_path / "fast.safetensors")
    session, expected = leanlstm.load(tmp_path / "fast.safetensors", like=path), stock(path).run(None, feeds)
    assert session.parts
    assert [each.dtype for each in session.run(None, feeds)] == [np.float16] * 2
    assert_same(session.run(None, feeds), expected, 5e-3)
    for source in (path, session):
        assert_same(leanlstm.Model(source, feeds)(**feeds), expected, 5e-3)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_a_dynamically_quantised_file(tmp_path):
    quantization.quantize_dynamic(tagger(), path := tmp_path / "int8.onnx", reduce_range=True)
    feeds, model = tagger_feeds(), leanlstm.Model(path)
    assert len(model.graph.parts) == 3
    assert relative_error(model(**feeds)[0], stock(path).run(None, feeds)[0]) < 0.03


@pytest.mark.parametrize("loudness", [1, 30])
def test_a_statically_quantised_file_keeps_its_ranges(tmp_path, loudness):
    g = Drawn()
    y = g("LSTM", g("Relu", g("MatMul", "x", matrix(8, 8))), *weights(hidden=32, inputs=8).values(), hidden_size=32)
    source = g.model([value("x", [None, 1, 8])], [value(g("MatMul", y, matrix(32, 12)), [None, 1, 1, 12])])

    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": noise(40, 1, 8)}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(saved(source, tmp_path), path := tmp_path / "qdq.onnx", Samples(), reduce_range=True)
    x = loudness * noise(40, 1, 8)
    assert relative_error(leanlstm.Model(path)(x), stock(path).run(None, {"x": x})[0]) < 0.05
