"""The time that ONNX Runtime spends on each kind of operator in a graph."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

from leanlstm.formats.onnx.constants import quiet_options
from leanlstm.formats.onnx.graphs import nested, subgraphs
from leanlstm.formats.onnx.regions import Cutter
from leanlstm.formats.onnx.session import Session
from leanlstm.formats.onnx.survey import Survey
from leanlstm.inspection import verdict
from leanlstm.inspection.verdict import Cost

# By a piece of the operator's name, since ONNX Runtime has fused and quantised forms of many.
KINDS = {
    verdict.RECURRENT: "LSTM GRU RNN",
    verdict.CONVOLUTIONS: "Conv Reorder",
    verdict.LINEAR: "MatMul Gemm",
    verdict.MOVEMENT: "Shape Reshape Squeeze Unsqueeze Transpose Slice Split Concat Gather Scatter Pad Expand Tile "
    "Cast Flatten Identity Range",
}


def costs_of(found: Survey, run: Callable[[Session], object], runs: int) -> list[Cost]:
    """`run` makes one request."""
    with tempfile.TemporaryDirectory() as folder:
        options = quiet_options()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = Session(found.original, options=options)
        for _ in range(runs):
            run(session)
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    times: dict[tuple[str, str], list[float]] = {}
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            times.setdefault((event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]), []).append(
                event["dur"]
            )
    names, kinds = _left_to_the_host(found)
    holders = {each.op_type for each in found.original.graph.all_nodes() if subgraphs(each)}
    known = {each.name for each in found.original.graph.all_nodes()}
    return [
        Cost(_kind(op), median(own) * len(own), name not in names if name in known else _kind(op) not in kinds)
        for (name, op), own in times.items()
        if op not in holders  # their time is that of the nodes inside
    ]


def _left_to_the_host(found: Survey) -> tuple[set[str], set[str]]:
    """The names of such nodes and, for nodes that ONNX Runtime makes up, the kinds of which most are."""
    model = found.with_operators(found.targets)
    cutter = Cutter(model, found.networks)
    ours = {place for region in cutter.regions() for place in region}
    names: set[str] = set()
    balance: Counter[str] = Counter()
    for place, node in cutter.variable_nodes.items():
        for each in nested(node):
            left = place not in ours and each.name not in found.targets
            names.update([str(each.name)] * left)
            balance[_kind(each.op_type)] += 1 if left else -1
    return names, set(+balance)


def _kind(operator: str) -> str:
    found = (kind for kind, pieces in KINDS.items() if any(piece in operator for piece in pieces.split()))
    return next(found, verdict.ARITHMETIC)
