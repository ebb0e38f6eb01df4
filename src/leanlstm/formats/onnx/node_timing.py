"""Times one recurrent node in ONNX Runtime and in the engine, each alone in a session."""

from functools import partial

import numpy as np
import onnx_ir as ir

from leanlstm.core import Network
from leanlstm.formats.onnx.builder import Builder, float_value
from leanlstm.formats.onnx.graphs import with_graph
from leanlstm.formats.onnx.nodes import INPUTS, SCALES
from leanlstm.formats.onnx.session import Session
from leanlstm.formats.onnx.survey import Survey, Target
from leanlstm.machine import race

SECONDS = 0.05
USUAL_STEPS, MOST_STEPS, MOST_ROWS = 16, 64, 64  # the first, where the graph leaves the length open


def speed_up(model: ir.Model, target: Target, network: Network, sizes: list[int | None], threads: int) -> float:
    """How many times as fast as the original node `network` runs, on an X of about these `sizes`."""
    b, x = Builder("one"), float_value("X")
    weights = [b.constant(target.weights[role]) if role in target.weights else None for role in (INPUTS + SCALES)[1:]]
    y = b.add(target.node.op_type, x, *weights, **target.node.attributes)
    b.nodes[0].name, b.nodes[0].domain = "node", target.node.domain
    single = Survey(with_graph(model, b.graph("one", [x], [y])), {"node": target}, {})
    single.model.ir_version = max(model.ir_version, 4)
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
