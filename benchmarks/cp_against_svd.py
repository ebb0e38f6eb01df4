"""CP beside SVD where bytes set the pace: the speaker encoder, a frame a call, whose 5.7 MB overflow a core's cache.

    python benchmarks/cp_against_svd.py FOLDER

FOLDER is that of speaker.py. Errors are those of whole windows, of speakers that no search saw.
"""

import argparse
from functools import partial
from pathlib import Path

import peers
import speaker
import torch
from report import heading, microseconds, table

import leanlstm
from leanlstm import Plan, Recipe

MATRICES = [f"lstm.l{layer}.{role}" for layer in range(3) for role in ("input", "recurrent")][1:]  # of 256 inputs
RANKS = ((64, 160), (128, 320))  # of SVD and of CP, at equal bytes
SEARCHES = {"a search with SVD": ["svd"], "a search with SVD and CP": ["svd", "cp"], "a search with everything": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--max-error", type=float, default=0.2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model, calibration, test = speaker.load(args.folder)
    frame, windows = test[:1, :1], test[:64]
    optimize = partial(leanlstm.optimize, model, calibration.split(4), request=frame, minutes=args.minutes)

    results = {"float32": optimize(plan=Plan(dict.fromkeys(MATRICES, Recipe())))}
    for ranks in RANKS:
        for kind, rank in zip(("svd", "cp"), ranks, strict=True):
            plan = Plan(dict.fromkeys(MATRICES, Recipe("float32", rank, kind)))
            results[f"{kind} {rank}"] = optimize(plan=plan, max_error=10)
    for key, techniques in SEARCHES.items():
        results[key] = optimize(max_error=args.max_error, techniques=techniques)

    models = {key: leanlstm.Model(result.model, frame) for key, result in results.items()}
    times = peers.race({key: partial(each, frame.numpy()) for key, each in models.items()}, rounds=9)
    with torch.no_grad():
        expected = model(windows).numpy()
    rows = [
        [
            key,
            str(sum(each.decomposition == "cp" for each in result.plan.maps.values())),
            f"{sum(each['bytes']['after'] for each in result.plan.measured['maps'].values()) / 1e6:.2f}",
            microseconds(times[key]),
            f"{peers.relative_error(models[key](windows.numpy()), expected):.4f}",
        ]
        for key, result in results.items()
    ]
    print(heading(1), table(["", "matrices as CP", "MB", "µs a frame", "error"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
