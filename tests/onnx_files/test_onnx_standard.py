"""ONNX's own tests of its operators. Each is right, or is refused by name."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from leanlstm.formats.onnx.survey import survey
from leanlstm.formats.onnx.translations import TRANSLATIONS, sequences
from leanlstm.formats.onnx.whole import graph_of_survey
from leanlstm.graph import reference
from leanlstm.graph.passes import simplified
from leanlstm.runtime import PackedGraph

NAMES_ITS_CAUSE = re.compile(r"node '|has the type|is left as it is")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = [each for each in collect_testcases() if "_expanded" not in each.name]
    arrays = np.ndarray | np.generic
    return [each for each in found if all(isinstance(one, arrays) for side in each.data_sets[0] for one in side)]


def outcome(case, fed):
    """With only the first `fed` inputs fed, and the others as weights."""
    model, (inputs, expected) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
    feeds = {port.name: np.array(each, order="C") for port, each in zip(model.graph.input, inputs, strict=True)}
    model.graph.initializer.extend(numpy_helper.from_array(feeds.pop(name), name) for name in list(feeds)[fed:])
    del model.graph.input[fed:]
    if model.graph.node[0].op_type == "LayerNormalization":  # its other outputs are for training
        del model.graph.output[1:], model.graph.node[0].output[1:]
        expected = expected[:1]
    try:
        graph = simplified(graph_of_survey(survey(model)))
        results = PackedGraph.of(graph).run(feeds), reference.run(graph, feeds)
    except ValueError as error:
        return "refused" if NAMES_ITS_CAUSE.search(str(error)) else f"{case.name}: {error}"
    for found, wanted in (pair for result in results for pair in zip(result, expected, strict=True)):
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype) or not np.allclose(
            found, wanted, 1e-3, 1e-4, True
        ):
            return f"{case.name} is wrong"
    return "right"


def test_each_is_right_or_refused(cases):
    with np.errstate(all="ignore"):
        outcomes = [(case, outcome(case, fed)) for case in cases for fed in {1, len(case.model.graph.input)}]
    counts = Counter(each for _, each in outcomes)
    assert [each for each in counts if each not in ("right", "refused")] == []
    right = {case.model.graph.node[0].op_type for case, each in outcomes if each == "right"}
    lists = sequences.TRANSLATIONS.keys()  # their cases take or give a list, which a graph does not
    assert set(TRANSLATIONS) - right - lists == {
        "Cast",
        "CastLike",
        "Einsum",
        "ReduceLogSumExp",
    }  # these have other types
    assert {"Attention", "LSTM", "GRU", "Softsign", "GroupNormalization", "Scan", "Loop"} <= right
