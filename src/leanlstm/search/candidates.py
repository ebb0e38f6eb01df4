"""The forms that a map could take, and those that a user's plan asks for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

from leanlstm.compress import shrinks
from leanlstm.core import LSTM, PRECISIONS, Plan
from leanlstm.core.plan import Choice
from leanlstm.search.job import Job
from leanlstm.search.sites import EXACT, Site
from leanlstm.search.wording import hint

# Whole int8 quads and, from 16 up, mostly whole vectors. The steps are of about a quarter to a half.
RANKS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1536, 2048)
DENSITIES = (0.05, 0.1, 0.2, 0.3, 0.5)
LEAST_PRUNED = 4096  # weights; a smaller map has too few blocks to choose among
EXACT_OUTPUTS = (8, 32)
PREVIEWED_OUTPUTS = 1024  # on a narrower layer, picking the largest outputs costs what the preview saves
# The lowest band's rank, as a share of the inputs. The higher that is, the more outputs go into the other two.
BAND_SHARES = (0.08, 0.12, 0.16, 0.2, 0.24, 0.28, 0.32, 0.4, 0.48)
MIDDLE_BAND, TOP_BAND = (0.9, 2.0), 0.4  # times that share: its outputs and its rank; the outputs of full rank
SMALL_TABLE_BYTES, TABLE_GROWTH = 2 << 20, 4  # a larger table may be so many times the size of its embedding
TABLE = Choice(table=True)


def candidates(site: Site, job: Job) -> list[Choice]:
    """The first is `EXACT`."""
    if job.standard_onnx:  # which keeps only the low rank of input maps
        ranks = [Choice(rank=rank) for rank in RANKS if site.role == "input" and site.checked and job.allows("svd")]
        return [EXACT, *(choice for choice in ranks if shrinks(site.original, choice, site.gates))]
    found = [EXACT, TABLE] if has_table(site) else [EXACT]
    if not site.checked:
        return found
    precisions = PRECISIONS if job.allows("precision") else ("float32",)
    found += [Choice(precision) for precision in precisions[1:]]
    fine = ["int16"] * (job.allows("precision") and site.original.density is None)
    found += map(Choice, fine)
    if site.exposed:
        return [choice for choice in found if choice.precision != "int4"]
    if site.role == "gate":
        return found
    if site.watched is not None and job.allows("precision") and site.original.density is None:
        found.append(Choice("dynamic"))
    kinds = [kind for kind in ("svd", "cp") if job.allows(kind) and (site.gates > 1 or kind == "svd")]
    most = min(site.original.inputs, site.original.outputs)
    factored = [
        Choice(precision, rank, kind)
        for kind in kinds
        for rank in RANKS
        if rank <= most or kind == "cp"  # which gains the most over SVD at ranks that a matrix cannot have
        for precision in precisions
    ]
    factored += [Choice(each, rank) for rank in RANKS if rank <= most and "svd" in kinds for each in fine]
    smaller = [choice for choice in factored if shrinks(site.original, choice, site.gates)]
    if site.groups > 1:
        return found + smaller
    if job.allows("sparsity") and site.original.multiply_adds >= LEAST_PRUNED:
        lower = [density for density in DENSITIES if density < (site.original.density or 1)]
        smaller += [Choice(precision, density=density) for density in lower for precision in precisions]
    for choice in smaller:
        found.append(choice)
        if choice.rank is not None and choice.decomposition == "svd" and site.partner is not None:
            found.append(replace(choice, shared=True))
        if (
            site.role == "output"
            and site.original.outputs >= PREVIEWED_OUTPUTS
            and (len(precisions) == 1 or choice.precision in ("int8", "int4"))
        ):
            found += [replace(choice, exact=count) for count in EXACT_OUTPUTS]
    if site.role == "output" and site.importance is not None and job.allows("svd"):
        found += [replace(each, precision=own) for each in _bands(site) for own in precisions if own != "int4"]
    return found


def has_table(site: Site) -> bool:
    if site.table is None:
        return False
    return len(site.table) * site.original.outputs * site.table.itemsize <= max(
        SMALL_TABLE_BYTES, TABLE_GROWTH * site.table.nbytes
    )


def _bands(site: Site) -> list[Choice]:
    outputs, inputs = site.original.outputs, site.original.inputs
    found = []
    for share in BAND_SHARES if outputs >= PREVIEWED_OUTPUTS else ():
        low, middle = (8 * math.ceil(each * share * inputs / 8) for each in (1, MIDDLE_BAND[1]))
        counts = [64 * math.ceil(each * share * outputs / 64) for each in (TOP_BAND, MIDDLE_BAND[0])]
        bands = [(counts[0], inputs), (counts[1], middle)][: 1 + (low < middle < inputs)]
        if low < inputs:
            found.append(Choice(rank=low, bands=tuple(bands)))
    return found


def planned(
    plan: Plan, sites: Mapping[str, Site], narrowed: Iterable[str], *, tables: bool = True
) -> dict[str, Choice]:
    """A choice for every map of the parts that `plan` names or has `narrowed`.

    What cannot be done is an error. `tables` says whether the sites know their embeddings yet.
    """
    given = {_current_name(name, sites): Choice.of(recipe) for name, recipe in plan.maps.items()}
    for name, choice in given.items():
        if name not in sites:
            raise ValueError(f"the plan names a matrix {name!r} that the model lacks; {hint(name, sites, 'matrices')}")
        if problem := _problem(sites[name], choice, given, tables):
            raise ValueError(f"the plan cannot make {name} {choice}: {problem}")
    parts = {sites[name].part for name in given} | set(narrowed)
    return {name: given.get(name, EXACT) for name, site in sites.items() if site.part in parts}


def _current_name(name: str, sites: Mapping[str, Site]) -> str:
    """A plan of the second release calls the layer head.0 of a captured module "/held.0/head/head.0/MatMul"."""
    if name in sites or not name.startswith("/held.0/"):
        return name
    scopes = name.split("/")[2:-1]
    path = ".".join(scope for scope, inner in pairwise([*scopes, ""]) if not inner.startswith(f"{scope}."))
    found = [each for each in sites if each == path] or [each for each in sites if each.endswith(f".{path}")]
    return found[0] if len(found) == 1 else name


def _problem(site: Site, choice: Choice, given: Mapping[str, Choice], tables: bool) -> str | None:
    outputs, inputs = site.original.outputs, site.original.inputs
    if site.role == "gate" and (choice.rank is not None or choice.prunes):
        return "an H-LSTM's gate matrix takes only a precision"
    if site.groups > 1 and (choice.prunes or choice.bands or choice.exact):
        return "a matrix in groups takes only a precision and a rank"
    if choice.precision == "dynamic" and site.kind is not LSTM:
        return f"dynamic precision watches the cell state of an LSTM, which {site.kind.with_article} lacks"
    if choice.precision == "dynamic" and (site.role != "recurrent" or not site.gates):
        return "only the recurrent matrix of a plain LSTM can be dynamic"
    if choice.precision == "dynamic" and site.gram is not None and site.watched is None:
        return "the model carries this layer's state itself, or calls it a step at a time, which restarts the detector"
    if choice.bands and (
        site.role != "output" or choice.bands[0][1] > inputs or sum(n for n, _ in choice.bands) >= outputs
    ):
        return "only a linear layer can have bands, with fewer outputs than it has and no higher rank than its inputs"
    if choice.decomposition == "cp" and site.gates < 2:
        return "only a matrix that puts out several gates has a CP decomposition"
    if choice.rank not in (None, site.original.rank) and not shrinks(site.original, choice, site.gates):
        return f"at that rank a matrix of {outputs} x {inputs} is no smaller"
    if choice.exact is not None and (site.role != "output" or choice.exact > outputs):
        return "only a linear layer can have exact outputs, and no more than it has in all"
    if choice.table and tables and site.table is None:
        return "the request does not feed it the rows of a small embedding"
    if choice.shared and given.get(site.partner or "") != choice:
        return f"{site.partner} must be the same" if site.partner else "no other matrix reads the same h"
    if not choice.is_lossless and not site.reached:
        return "no held-back sample reaches it, so the change could not be checked"
    return None
