"""Times one recurrent node in ONNX Runtime and in the engine, each alone in a session."""

from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from leanlstm.core import Network
from leanlstm.formats.onnx.graphs import alone
from leanlstm.formats.onnx.nodes import INPUTS, SCALES
from leanlstm.formats.onnx.session import Session
from leanlstm.formats.onnx.survey import Survey, Target
from leanlstm.machine import race

SECONDS = 0.05
USUAL_STEPS, MOST_STEPS, MOST_ROWS = 16, 64, 64  # the first, where the graph leaves the length open


def speed_up(model: ModelProto, target: Target, network: Network, sizes: list[int], threads: int) -> float:
    """How many times as fast as the original node `network` runs, on an X of about these `sizes`."""
    node = NodeProto(op_type=target.node.op_type, name="node", output=["Y"], attribute=target.node.attribute)
    node.domain = target.node.domain
    node.input.extend(role if role == "X" or role in target.weights else "" for role in INPUTS + SCALES)
    while not node.input[-1]:  # a GRU or an RNN takes fewer
        node.input.pop()
    weights = [numpy_helper.from_array(values, role) for role, values in target.weights.items()]
    x = helper.make_tensor_value_info("X", TensorProto.FLOAT, None)
    single = Survey(
        alone(model, helper.make_graph([node], "one", [x], [ValueInfoProto(name="Y")], weights)), {"node": target}, {}
    )
    try:
        theirs = Session(single.model, threads=threads)
    except ValueError:
        return np.inf
    ours = single.session({"node": network}, threads)
    steps, batch = (*sizes, 0, 0)[:2]
    shape = min(steps or USUAL_STEPS, MOST_STEPS), min(batch or 1, MOST_ROWS), network.inputs
    feeds = {"X": np.random.default_rng(0).standard_normal(shape, np.float32)}
    times = race({each: partial(each.call, feeds) for each in (theirs, ours)}, seconds=SECONDS, summary=min)
    return times[theirs] / times[ours]
