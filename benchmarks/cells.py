"""An LSTM that is spelled as a Scan which no pass recognises, against the fused layer and ONNX Runtime, in float32.

python benchmarks/cells.py [--steps 100]
"""

import argparse
import os
from functools import partial

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import leanlstm
from leanlstm.machine import probe, race

SIZES = [(16, 1), (64, 1), (128, 1), (128, 4), (128, 32), (256, 1), (512, 1), (512, 8)]  # units, and rows


def spelled_out(units: int, rows: int, *, recognisable: bool) -> onnx.ModelProto:
    """A limit on c that is never reached keeps it from being an LSTM."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
    g (float[steps,{rows},{units}] x) => (float[steps,{rows},{units}] y)
            <int64[2] size = {{{rows}, {units}}}, float most = {{1000}}> {{
        first = ConstantOfShape(size)
        hn, cn, y = Scan (first, first, x) <num_scan_inputs = 1, body = step (h, c, frame) => (h1, c1, out) {{
            a = MatMul(frame, W)  b = MatMul(h, R)  ab = Add(a, b)  sums = Add(ab, B)
            si, sf, sg, so = Split <axis = 1> (sums)  i = Sigmoid(si)  f = Sigmoid(sf)  g = Tanh(sg)  o = Sigmoid(so)
            kept = Mul(f, c)  added = Mul(i, g)  c0 = Add(kept, added)
            c1 = {"Identity(c0)" if recognisable else "Min(c0, most)"}
            squashed = Tanh(c1)  h1 = Mul(o, squashed)  out = Identity(h1) }}> }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"W": (units, 4 * units), "R": (units, 4 * units), "B": (4 * units,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, "f") / units, name))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    steps, options = parser.parse_args().steps, onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    print(f"Nanoseconds a step on {probe(brief=True).cpu}\nunits  rows  ONNX Runtime     fused      scan  scan / fused")
    for units, rows in SIZES:
        x = np.random.default_rng(1).standard_normal((steps, rows, units), np.float32)
        fused, scan = (spelled_out(units, rows, recognisable=each) for each in (True, False))
        calls = {
            "theirs": partial(onnxruntime.InferenceSession(fused.SerializeToString(), options).run, None, {"x": x})
        }
        calls |= {"fused": partial(leanlstm.Model(fused), x), "scan": partial(leanlstm.Model(scan), x)}
        theirs, ours, general = (1e9 * each / steps for each in race(calls, seconds=0.5).values())
        print(f"{units:5}{rows:6}{theirs:14.0f}{ours:10.0f}{general:10.0f}{general / ours:14.2f}")


if __name__ == "__main__":
    main()
