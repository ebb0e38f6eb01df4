"""Measures how much harm each form of each map does on its own."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest

from leanlstm.core.plan import Choice
from leanlstm.search.costs import Costs
from leanlstm.search.frontier import Option, combine, pareto
from leanlstm.search.sites import EXACT, Selection, Site

SLACK = 1.2  # the cost model is rough, so a form stays on the shortlist until it looks this much slower
CP_GAIN = 0.9  # at one rank CP is far less accurate than SVD, so it must look at least this much faster
PROMISING = 1.1  # a family of forms is explored while its last one came this close to the best time at its distance


def shortlist(site: Site, choices: list[Choice], costs: Costs) -> list[Choice]:
    """Drops the forms that the cost model expects to be no faster than a more accurate one."""

    def promising(choice: Choice) -> bool:
        rivals = [EXACT, Choice(choice.precision), replace(choice, precision="float32", exact=None)]
        if choice.precision in ("int4", "dynamic"):
            rivals.append(replace(choice, precision="int8"))
        seconds = costs.predicted(site, choice)
        if choice.decomposition == "cp":
            svd = replace(choice, decomposition="svd")
            if svd in choices and seconds > CP_GAIN * costs.predicted(site, svd):
                return False
        slack = 1.0 if choice.precision in ("float16", "int16", "int4") else SLACK
        return all(seconds < slack * costs.predicted(site, rival) for rival in rivals if rival != choice)

    return [EXACT, *filter(promising, choices[1:])] if costs.is_used(site) else [EXACT]


class Sensitivities:
    """The distance of the whole model's outputs when one map, or one pair that shares a factor, is changed.

    Rank and precision are measured apart and added, so a map needs a run for each of them and not for each pair.
    """

    def __init__(self, sites: Mapping[str, Site], shortlists: Mapping[str, list[Choice]], costs: Costs) -> None:
        self._sites, self._shortlists, self._costs = sites, shortlists, costs
        self._measured: dict[tuple[str, Choice], float] = {}

    def pending(self) -> Iterator[Selection]:
        """What to measure next, so that the most telling runs come first and every map gets its turn."""
        for family in (
            self._precisions,
            self._bands,
            self._ranks,
            self._densities,
            self._shared_ranks,
            self._previews,
            self._cp_ranks,
        ):
            for turn in zip_longest(*map(family, self._sites.values())):
                yield from filter(None, turn)

    def count(self) -> int:
        """About how many runs `pending` will ask for."""
        return sum(len(self._bases(site, lambda choice: not choice.exact)) + 2 for site in self._sites.values())

    def record(self, selection: Selection, distance: float) -> None:
        name, choice = next(iter(selection.items()))
        self._measured[name, choice] = distance if distance >= 0 else math.inf

    def options(self, site: Site) -> list[Option]:
        """The measured forms of this map alone."""
        return [self._option({site.name: choice}) for choice in self._shortlists[site.name] if not choice.shared]

    def groups(self) -> Iterator[list[Option]]:
        """Sets of options that can be chosen independently of each other."""
        for site in self._sites.values():
            if site.partner is None:
                yield self.options(site)
            elif site.role == "recurrent":
                apart = combine(pareto(self.options(site)), pareto(self.options(self._sites[site.partner])))
                shared = [choice for choice in self._shortlists[site.name] if choice.shared]
                both = [choice for choice in shared if choice in self._shortlists[site.partner]]
                yield apart + [self._option({site.name: choice, site.partner: choice}) for choice in both]

    def _option(self, selection: Selection) -> Option:
        name, choice = next(iter(selection.items()))
        seconds = sum(self._costs.seconds(self._sites[key], choice) for key in selection)
        distance = 0.0 if _base(choice).is_lossless else self._measured.get((name, _base(choice)), math.inf)
        for key in selection if choice.precision != "float32" else ():
            roundings = 1 if choice.rank is None else 2
            distance += roundings * self._measured.get((key, Choice(choice.precision)), math.inf)
        return Option(seconds, distance, selection)

    def _precisions(self, site: Site) -> Iterator[Selection]:
        used = {choice.precision for choice in self._shortlists[site.name]}
        seconds = self._costs.seconds
        if "dynamic" in used and seconds(site, Choice("dynamic")) >= seconds(site, Choice("int8")):  # slow to calibrate
            used.discard("dynamic")
        return ({site.name: Choice(each)} for each in ("int8", "int16", "float16", "int4", "dynamic") if each in used)

    def _ranks(self, site: Site) -> Iterator[Selection]:
        plain = self._bases(
            site, lambda c: c.decomposition == "svd" and not (c.shared or c.exact or c.prunes or c.bands)
        )
        return ({site.name: base} for base in plain[::2] + plain[1::2])

    def _bands(self, site: Site) -> Iterator[Selection]:
        return ({site.name: base} for base in self._bases(site, lambda choice: bool(choice.bands)))

    def _densities(self, site: Site) -> Iterator[Selection]:
        return ({site.name: base} for base in self._bases(site, lambda choice: choice.prunes and not choice.exact))

    def _shared_ranks(self, site: Site) -> Iterator[Selection]:
        if site.role == "recurrent" and site.partner is not None:
            yield from ({site.name: base, site.partner: base} for base in self._bases(site, lambda c: c.shared))

    def _previews(self, site: Site) -> Iterator[Selection]:
        for count in {choice.exact for choice in self._shortlists[site.name]} - {None}:
            previews = [base for base in self._bases(site, bool) if base.exact == count]
            for prunes in (False, True):
                yield from self._while_promising(site, [base for base in previews if base.prunes == prunes])

    def _cp_ranks(self, site: Site) -> Iterator[Selection]:
        return self._while_promising(site, self._bases(site, lambda choice: choice.decomposition == "cp"))

    def _while_promising(self, site: Site, bases: list[Choice]) -> Iterator[Selection]:
        """Up and down from the middle rank, and then down from the highest, where CP gains the most over SVD."""
        middle = len(bases) // 2
        for way in (bases[middle:], bases[:middle][::-1], bases[::-1]):
            for base in way:
                if (site.name, base) not in self._measured:
                    yield {site.name: base}
                options = self.options(site)
                family = [option for option in options if _base(option.selection[site.name]) == base]
                if not any(_is_near_best(option, options) for option in family):
                    break

    def _bases(self, site: Site, wanted: Callable[[Choice], bool]) -> list[Choice]:
        """By rising size, in float32, the smaller forms that timing found faster than the dense map."""
        listed, seconds = self._shortlists[site.name], self._costs.seconds
        found = {
            _base(choice): None
            for choice in listed
            if not _base(choice).is_lossless and wanted(choice)
            if choice.shared or seconds(site, choice) < seconds(site, Choice(choice.precision))
        }
        return list(found)


def _base(choice: Choice) -> Choice:
    return replace(choice, precision="float32")


def _is_near_best(option: Option, options: list[Option]) -> bool:
    best = min(other.seconds for other in options if other.distance <= option.distance)
    return math.isfinite(option.distance) and option.seconds <= PROMISING * best
