"""Feeds changed files to a parser, which must take each or raise a ValueError, soon and in little memory.

    python tests/fuzzing/fuzz.py model|graph|plan|checkpoint|samples|onnx [--seconds 600] [--cases N] [--first N]

A case follows from its number alone, so `--first N --cases 1` repeats one.
"""

import argparse
import contextlib
import faulthandler
import io
import itertools
import json
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
from mutations import changed_arrays, changed_bytes, changed_tree

import leanlstm
from leanlstm.core import Network
from leanlstm.core.files import MODEL, read_archive
from leanlstm.runtime import pack

DATA = Path(__file__).resolve().parents[1] / "data"
MOST_BYTES, MOST_SECONDS = 6 << 30, 30


def changed_file(kind, content, rng):
    if rng.random() < 0.2:
        return changed_bytes(content, rng)
    manifest, arrays = kind.unseal(io.BytesIO(content))
    if rng.random() < 0.6:
        return kind.seal(json.dumps(changed_tree(manifest, rng)), arrays)
    return kind.seal(json.dumps(manifest), changed_arrays(arrays, rng))


def model(rng, path):
    """Whatever loads is also run, since the kernels trust what the reader lets through."""
    path.write_bytes(changed_file(MODEL, rng.choice(sorted(DATA.glob("version-*.safetensors"))).read_bytes(), rng))
    for part in read_archive(path).parts.values():
        pack(part).run(np.ones((3, 2, part.inputs) if isinstance(part, Network) else (2, part.inputs), np.float32))


def graph(rng, path):
    path.write_bytes(changed_file(MODEL, rng.choice(sorted(DATA.glob("graph-*.safetensors"))).read_bytes(), rng))
    if isinstance(loaded := leanlstm.load(path), leanlstm.Model):
        sizes = [[2 if size is None else min(size, 99) for size in port.shape or ()] for port in loaded.inputs]
        loaded(*(np.ones(shape, port.dtype) for shape, port in zip(sizes, loaded.inputs, strict=True)))
        leanlstm.save(loaded, path)


def plan(rng, path):
    text = (DATA / "plan-version-1.json").read_bytes()
    path.write_bytes(
        changed_bytes(text, rng) if rng.random() < 0.4 else json.dumps(changed_tree(json.loads(text), rng)).encode()
    )
    loaded = leanlstm.Plan.load(path)
    assert leanlstm.Plan.from_json(loaded.to_json()).maps == loaded.maps


def checkpoint(rng, path):
    from frozen_job import FILE, Stopped, job

    from leanlstm.nn.train.serialisation import CHECKPOINT

    path.write_bytes(changed_file(CHECKPOINT, FILE.read_bytes(), rng))
    with contextlib.suppress(Stopped), contextlib.redirect_stderr(io.StringIO()):
        job(path, steps=0)


def samples(rng, path):
    from leanlstm.calls.feeds import Input
    from leanlstm.cli.samples.columns import Columns
    from leanlstm.cli.samples.sources import Source

    values, file = np.arange(24, dtype=np.float32).reshape(8, 3) / 7, io.BytesIO()
    if (kind := rng.randrange(5)) < 3:
        (np.save, np.savez, np.savez_compressed)[kind](file, values)
    else:
        rows = "\r\n".join(";".join(f"{each:.2f}" for each in row) for row in values).replace(".", ",")
        text = f"Readings\n\na;b;c\n{rows}" if kind == 3 else rows.replace(",", ".").replace(";", ",")
        file.write(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    path.write_bytes(changed_bytes(file.getvalue(), rng))
    wanted = Input("x", np.dtype(rng.choice(["f4", "i8"])), rng.choice([(None, None, 3), (1, 3), (1, None), (1, 4, 3)]))
    with contextlib.redirect_stderr(io.StringIO()):
        Source({"x": wanted}, ["x"], [], Columns(), rng.choice([None, 4]), False).arrays(path)


def onnx(rng, path):
    sys.path.append(str(DATA.parent / "onnx_files"))
    from onnx_cases import one_node

    options = rng.choice([{}, {"layout": 1, "clip": 2.0}, {"activations": ["HardSigmoid", "Elu", "Tanh"]}])
    path.write_bytes(changed_bytes(one_node("WRBP", hidden=1, **options).SerializeToString(), rng))
    leanlstm.accelerate(path, include="*")


def main():
    targets = {each.__name__: each for each in (model, graph, plan, checkpoint, samples, onnx)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=targets)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time, for each")
    parser.add_argument("--cases", type=int)
    parser.add_argument("--first", type=int, default=0)
    args, faults = parser.parse_args(), {}
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    faulthandler.enable()
    for name in args.targets:
        end, refused, done = time.process_time() + args.seconds, 0, 0
        with tempfile.TemporaryDirectory() as folder:
            for case in itertools.islice(itertools.count(args.first), args.cases):
                faulthandler.dump_traceback_later(MOST_SECONDS if done else 10 * MOST_SECONDS, exit=True)
                try:
                    targets[name](random.Random(case), Path(folder, "file"))
                except ValueError:
                    refused += 1
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    faults.setdefault((place.filename, place.lineno), f"{name}, case {case}: {error!r:.200}")
                done += 1
                if time.process_time() > end:
                    break
        print(f"{name}: {done} cases, of which {refused} were refused")
    faulthandler.cancel_dump_traceback_later()
    sys.exit("\n".join(f"{fault} at {file}:{line}" for (file, line), fault in faults.items()) or 0)


if __name__ == "__main__":
    main()
