"""Turns choices into maps and parts."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from leanlstm.calls.call import Call
from leanlstm.compress import prune_map, quantise_map
from leanlstm.compress.bands import fit_bands
from leanlstm.compress.cp import fit_cp
from leanlstm.compress.rewrite import last_rewrite
from leanlstm.compress.svd import Spectrum
from leanlstm.core import Affine, Dense, LinearMap, Part, Preview, maps_of, qualified, with_maps
from leanlstm.core.network import networks_in, with_fast_activations
from leanlstm.core.plan import Choice
from leanlstm.search.clock import Clock
from leanlstm.search.detectors import calibrate_detector, with_detector
from leanlstm.search.sites import EXACT, Selection, Site


class Fitter:
    """Rewrites the maps of `parts`, and remembers the work that is slow to repeat.

    It raises `OutOfTimeError` in place of a rewrite that would take longer than the `clock` has left.
    """

    def __init__(self, sites: Mapping[str, Site], parts: Mapping[str, Part], clock: Clock) -> None:
        self._sites, self._parts, self._clock = sites, parts, clock
        self._sources = {key: found for name, part in parts.items() for key, found in maps_of(part, name).items()}
        self._spectra: dict[tuple[str, ...], Spectrum] = {}
        self._slow: dict[tuple[str, Choice], LinearMap] = {}
        self._latest: dict[str, tuple[Selection, Part]] = {}

    def parts(self, selection: Selection) -> dict[str, Part]:
        """Every part that `selection` names a map of. One whose choices are as last time is the same object."""
        built = {}
        for name in dict.fromkeys(self._sites[key].part for key in selection):
            own = {key: selection.get(key, EXACT) for key in maps_of(self._parts[name], name)}
            if name not in self._latest or self._latest[name][0] != own:
                self._latest[name] = own, self._part(name, own)
            built[name] = self._latest[name][1]
        return built

    def continued(self, trained: Mapping[str, Part], had: Selection, wanted: Selection) -> dict[str, Part]:
        """`wanted`, cut from parts that were trained as `had` wherever those have enough left."""
        learnt, kept = {}, {}
        for name, part in trained.items():
            for key, found in maps_of(part, name).items():
                old, new = had[key], wanted[key]
                if _of_weights(old) == _of_weights(new):
                    kept[key] = found
                elif (
                    old.exact is None
                    and (new.prunes or not old.prunes)
                    and (old.rank is None or (new.rank or np.inf) <= old.rank)
                ):
                    learnt[key] = LinearMap.of(found.dense())
        originals = self._sources | learnt
        sources = {name: with_maps(_without_preview(part), originals, name) for name, part in trained.items()}
        parts = Fitter(self._sites, sources, self._clock).parts(wanted)
        return {
            name: trained[name] if name in kept and isinstance(part, Affine) else with_maps(part, kept, name)
            for name, part in parts.items()
        }

    def _part(self, name: str, choices: Selection) -> Part:
        part = self._parts[name]
        maps = {key: self._map(key, choice) for key, choice in choices.items() if _of_weights(choice) != EXACT}
        if isinstance(part, Affine) and (exact := choices[name].exact) is not None:
            return replace(part, map=LinearMap.of(part.map.dense()), preview=Preview(maps[name], exact))
        fast = [key for key, choice in choices.items() if choice.activations == "fast"]
        return with_fast_activations(with_maps(part, maps, name) if maps else part, fast, name)

    def _map(self, name: str, choice: Choice) -> LinearMap:
        site = self._sites[name]
        found = self._fitted(site, replace(_of_weights(choice), table=False, exact=None))
        return replace(found, table=site.table) if choice.table else found

    def _fitted(self, site: Site, choice: Choice) -> LinearMap:
        if (site.name, choice) in self._slow:
            return self._slow[site.name, choice]
        readers, inputs = self._readers(site, choice), site.original.inputs
        gram = readers[0].gram  # the same for both readers, so that a shared factor is rounded alike
        rewrite, earlier = last_rewrite(choice)
        if rewrite == "quantise":
            exact = self._fitted(site, earlier)
            compensated = gram is not None and choice.precision not in ("float16", "int16")
            try:
                with self._step("compensating" if compensated else "rounding", site):
                    found = quantise_map(exact, choice.precision, gram)
            except ValueError as error:
                raise ValueError(f"{site.name}: {error}") from None
            if choice.precision == "dynamic" and site.watched is not None:
                with self._clock.step("detector"):
                    found = self._calibrated(site, choice, found, site.watched)
        elif rewrite == "prune":
            whole, density = self._fitted(site, earlier), choice.density or 1
            with self._step("pruning", site, 1 + density**3 * inputs**2 / 20_000):
                found = prune_map(whole, density, gram, site.importance, gates=site.gates)
        elif choice.rank is None:
            return self._sources[site.name]
        elif choice.bands:
            with self._step("spectrum", site, 3 * (100 + inputs)):
                found = fit_bands(self._sources[site.name].dense(), choice.rank, choice.bands, gram, site.importance)
        elif choice.decomposition == "cp":
            with self._step("cp", site, choice.rank + inputs / 50):
                found = fit_cp(self._sources[site.name].dense(), choice.rank, gram, site.importance, gates=site.gates)
        else:
            return self._truncated(site, readers, choice.rank)
        if choice.precision not in ("float16", "int16"):
            self._slow[site.name, choice] = found
        return found

    def _step(self, kind: str, site: Site, work_per_weight: float = 1.0) -> AbstractContextManager[None]:
        work = site.original.inputs * site.original.outputs * work_per_weight
        return self._clock.step(kind, work)

    def _calibrated(self, site: Site, choice: Choice, linear_map: LinearMap, call: Call) -> LinearMap:
        cells = networks_in(self._parts)[site.part].cells()
        cell = next(cell for name, cell in cells if qualified(site.part, name, "recurrent") == site.name)
        best = calibrate_detector(replace(cell, recurrent=linear_map), call)
        site.at_four_bits[choice] = best.share
        return with_detector(linear_map, best.detector)

    def _readers(self, site: Site, choice: Choice) -> list[Site]:
        if not choice.shared or site.partner is None:
            return [site]
        return [site, self._sites[site.partner]][:: 1 if site.role == "recurrent" else -1]

    def _truncated(self, site: Site, readers: list[Site], rank: int) -> LinearMap:
        """Maps that share their first factor are factorised as one, stacked."""
        names = tuple(reader.name for reader in readers)
        if names not in self._spectra:
            stacked = np.concatenate([self._sources[name].dense() for name in names])
            known = [reader.importance for reader in readers if reader.importance is not None]
            importance = np.concatenate(known) if len(known) == len(readers) else None
            with self._step("spectrum", site, len(readers) * (100 + site.original.inputs)):
                self._spectra[names] = Spectrum(stacked, readers[0].gram, importance)
        first, second = self._spectra[names].truncated(rank).factors
        ends = np.cumsum([reader.original.outputs for reader in readers])  # narrowing can leave two layers unequal
        return LinearMap((first, Dense(np.split(second.values, ends)[readers.index(site)])))


def _without_preview(part: Part) -> Part:
    return replace(part, preview=None) if isinstance(part, Affine) else part


def _of_weights(choice: Choice) -> Choice:
    return replace(choice, activations="exact")
