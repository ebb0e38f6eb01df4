"""Whether a checkpoint is of the job at hand.

What no restart of one script changes is refused. What a restart may change, as it does data that the script draws
without a seed, is a doubt: the job goes on, with a warning.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from leanlstm.nn.distributed.workers import Team
from leanlstm.nn.train import fingerprints
from leanlstm.nn.train.batches import Batches

SLACK = 0.1  # the share by which the number of batches may move, as it does where they are packed by length at random
HOW_IT_RUNS = {"params", "fused", "foreach", "capturable", "differentiable"}  # no part of what an optimiser computes


def describe(model: nn.Module, clip: float | None, **functions: object) -> dict[str, Any]:
    """Call it before `model` changes its form."""
    hints = fingerprints.model_code(model)
    for role, function in functions.items():
        hints |= fingerprints.function(role, function)
    if (seed := fingerprints.seed()) is not None:
        hints["the seed"] = str(seed)
    return {
        "modules": fingerprints.modules(model),
        "options": {"clip": str(clip and float(clip))},
        "hints": hints,
        "weights": fingerprints.digest(list(model.parameters())),
    }


class Identity:
    """All workers hold the same `facts`, and so reach the same verdict. A refusal is a ValueError."""

    def __init__(self, described: dict[str, Any], batches: Batches, epochs: int, team: Team) -> None:
        shares = team.everyone(batches.facts())
        self.facts: dict[str, Any] = team.agree(described) | {"shares": shares}
        self.doubts: list[str] = []
        self.finished = False
        self._epochs, self._counted = epochs, any(share["counted"] for share in shares)

    def compare(self, saved: Mapping[str, Any], shared: Mapping[str, Any], workers: int) -> None:
        """`saved` are a checkpoint's facts. The first release wrote none, so only what both sides have is compared."""
        self.finished = shared["place"]["epoch"] >= self._epochs
        if "modules" in saved:
            self._compare_modules(saved["modules"], self.facts["modules"])
        if workers == len(self.facts["shares"]):
            self._compare_data(saved.get("shares", []), shared["steps"] // self._epochs)
        else:
            self._compare_shared_anew(saved.get("shares", []))
        self._compare_options(saved.get("options", {}), self.facts["options"])
        self.doubts += _differences(saved.get("hints", {}), self.facts["hints"])
        # Fresh random weights are usual in a restart. But a call that trains nothing ignores those that it was given.
        if self.finished and saved.get("weights", self.facts["weights"]) != self.facts["weights"]:
            self.doubts.append("it started from other weights")

    def compare_optimizers(self, saved: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        for old, new in zip(saved, groups, strict=False):
            self._compare_options(_settings(old), _settings(new))

    def _compare_options(self, saved: Mapping[str, Any], mine: Mapping[str, Any]) -> None:
        """These apply from here on, which they cannot if no step is left."""
        for difference in _differences(saved, mine):
            self._note(difference, certain=self.finished)

    def _compare_modules(self, saved: Mapping[str, Any], mine: Mapping[str, Any]) -> None:
        absent = {"class": "absent"}
        for name in {**saved, **mine}:
            for difference in _differences(saved.get(name, absent), mine.get(name, absent)):
                self._note(f"in {f'module {name}' if name else 'the model'}, {difference}", certain=True)

    def _compare_data(self, saved: list[dict[str, Any]], longest: int) -> None:
        mine = self.facts["shares"]
        old, new = _values(saved, "examples"), _values(mine, "examples")
        if old and new and sum(old) != sum(new):
            self._note(_difference("the number of examples", *_totals(old, new)), certain=True)
        if longest != (count := max(_values(mine, "batches"))):
            # The same examples in batches of another size are an option, which a job may change as it goes on.
            far = not self._counted and abs(count - longest) > max(1, SLACK * longest)
            difference = _difference("the number of batches in an epoch", longest, count)
            self._note(difference, certain=far and (self.finished or not new))
        old, new = _values(saved, "digest"), _values(mine, "digest")
        if old and new and sum(old) != sum(new):
            self.doubts.append("the values in train differ")

    def _compare_shared_anew(self, saved: list[dict[str, Any]]) -> None:
        """Each worker may hold all of the data or a part, and parts may be padded or cut, so nothing is certain."""

        def differs(key: str) -> bool | None:
            old, new = _values(saved, key), _values(self.facts["shares"], key)
            return set(old) != set(new) and sum(old) != sum(new) if old and new else None

        examples = differs("examples")
        if examples or (examples is None and differs("batches")):
            self.doubts.append("the workers hold another amount of data")
        elif differs("digest"):
            self.doubts.append("the values in train differ, or are shared out in another way")

    def _note(self, difference: str, *, certain: bool) -> None:
        if certain:
            raise ValueError(f"it is of another job: {difference}")
        if difference not in self.doubts:
            self.doubts.append(difference)


def _values(shares: list[dict[str, Any]], key: str) -> list[int]:
    """Every worker's, or none if some worker cannot tell."""
    found = [share[key] for share in shares]
    return [] if None in found else found


def _totals(old: list[int], new: list[int]) -> tuple[str, str]:
    return " + ".join(map(str, old)), " + ".join(map(str, new))


def _settings(group: Mapping[str, Any]) -> dict[str, object]:
    kept = {key: each for key, each in group.items() if key not in HOW_IT_RUNS and fingerprints.is_plain(each)}
    return {f"the optimiser's {key}": each for key, each in kept.items()}


def _differences(saved: Mapping[str, Any], mine: Mapping[str, Any]) -> Iterator[str]:
    return (_difference(key, saved[key], mine[key]) for key in mine if key in saved and saved[key] != mine[key])


def _difference(what: str, saved: object, mine: object) -> str:
    return f"{what} is {saved} in the checkpoint, and {mine} in this call"
