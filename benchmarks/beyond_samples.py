"""Does the budget hold on the deployed models' test clips, and twice the budget on speech unlike their samples?

    python benchmarks/beyond_samples.py FOLDER [NAME ...] [--seeds 0 1 2] [--out RESULTS]

FOLDER holds real_models.py and more_models.py. Each figure is an error over the model's budget, the worst of the seeds.
"""

import argparse
import logging
from collections import defaultdict
from pathlib import Path

import other_speech
from deployed_models import open_cases
from report import heading, table

import leanlstm

TEST = "test clips"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--out", type=Path, help="the folder for each result")
    args = parser.parse_args()
    cases = open_cases(parser, args.folder)
    logging.disable(logging.WARNING)
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name in args.names or cases.CASES:
        case, changes = cases.CASES[name](), other_speech.CHANGES if name in other_speech.MODELS else {}
        inputs = {TEST: case} | {key: other_speech.case_of(cases, name, each) for key, each in changes.items()}
        expected = {key: each.outputs(cases.stock(case.path)) for key, each in inputs.items()}
        for seed in args.seeds:
            options = {"state": case.state or None, "max_error": case.max_error, "minutes": args.minutes, "seed": seed}
            try:
                result = leanlstm.optimize(case.path, case.samples, **options)
            except ValueError as refusal:
                print(f"{name} is refused: {refusal}", flush=True)
                break
            for key, each in inputs.items():
                found[name][key].append(cases.error(each.outputs(result.model), expected[key]) / case.max_error)
            print(f"{name}, seed {seed}:", *(f"{key} {row[-1]:.2f};" for key, row in found[name].items()), flush=True)
            if args.out is not None:
                args.out.mkdir(parents=True, exist_ok=True)
                leanlstm.save(result.model, args.out / f"{name}-{seed}.safetensors")
                (args.out / f"{name}-{seed}.txt").write_text(str(result), encoding="utf-8")
    keys = [TEST, *other_speech.CHANGES]
    rows = [[name, *(f"{max(row[key]):.2f}" if key in row else "" for key in keys)] for name, row in found.items()]
    errors = [each for row in found.values() for each in row[TEST]]
    over = f"{sum(not each <= 1 for each in errors)} of {len(errors)} results are over budget on the test clips."
    print(heading(1), table(["model", *keys], rows), over, sep="\n\n")


if __name__ == "__main__":
    main()
