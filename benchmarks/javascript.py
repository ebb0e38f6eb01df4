"""The ten deployed models in WebAssembly, raced against onnxruntime-web on one thread.

    python benchmarks/javascript.py FOLDER --results RESULTS [NAME ...] [--host chromium] [--node PATH]

RESULTS is what deployed_models.py wrote with --out. Run `make wasm` first, and `npm install` in benchmarks/js.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import numpy as np
from deployed_models import ABOUT, FIRST_TEN, open_cases, outputs_of
from report import ROOT, microseconds, table

import leanlstm
from leanlstm.machine.system import cpu_name


def write_case(cases: Any, case: Any, optimised: Path, folder: Path) -> float:
    """Returns how far the outputs of two native instruction sets are apart."""
    shutil.copy(case.path, folder / "original.onnx")
    shutil.copy(optimised, folder / "optimised.safetensors")
    leanlstm.save(leanlstm.Model(case.path, state=case.state or None), folder / "float32.safetensors")
    native = outputs_of(leanlstm.load(optimised), case.test)
    with mock.patch.dict(os.environ, LEANLSTM_ISA="portable"):
        portable = outputs_of(leanlstm.load(optimised), case.test)
    original = dict(zip(native, case.outputs(cases.stock(case.path)), strict=True))
    with open(folder / "values", "wb") as values:

        def stored(array: np.ndarray) -> dict[str, Any]:
            first = values.tell()
            end = first + values.write(array.tobytes())
            return {"type": array.dtype.name, "dims": array.shape, "first": first, "end": end}

        whole = {"clips": case.test, "state": case.state, "original": original, "native": native}
        (folder / "case.json").write_text(json.dumps(whole, default=stored))
    return cases.error(list(portable.values()), list(native.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--host", choices=["node", "chromium"], default="node")
    parser.add_argument("--node", default="node")
    args = parser.parse_intermixed_args()
    cases, rows, gains = open_cases(parser, args.folder), [], []
    for name in args.names or FIRST_TEN:
        with tempfile.TemporaryDirectory() as folder:
            apart = write_case(cases, case := cases.CASES[name](), args.results / f"{name}.safetensors", Path(folder))
            found = json.loads(subprocess.check_output([args.node, ROOT / "benchmarks/js/main.js", folder, args.host]))
        gains.append(found["overPeer"] if found["error"] <= case.max_error else 1.0)
        times = map(microseconds, found["seconds"].values())
        errors = f"{found['error'] / case.max_error:.2f}", f"{found['fromNative']:.0e}", f"{apart:.0e}"
        rows.append([ABOUT[name][0], *times, f"{gains[-1]:.1f}x", *errors])
    header = ["model", "onnxruntime-web, µs", "float32", "optimised", "gain", "error over budget", "from native"]
    rows.append(["geometric mean", "", "", "", f"**{geometric_mean(gains):.1f}x**", "", "", ""])
    version = subprocess.check_output([args.node if args.host == "node" else "chromium", "--version"], text=True)
    print(table([*header, "portable from native"], rows))
    print(f"\n{cpu_name()}, {args.host} {version.strip()}, {found['instructionSet']}")


if __name__ == "__main__":
    main()
