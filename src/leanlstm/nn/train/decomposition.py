"""The switch from dense matrices to factors: watches their inputs, chooses their ranks, and truncates them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from leanlstm.calls.observer import Observer
from leanlstm.compress.svd import Spectrum
from leanlstm.core import qualified
from leanlstm.core.patterns import Patterns
from leanlstm.nn.distributed.workers import Team
from leanlstm.nn.layers.conversion import check_factorable, extend_layers, factorise, finite_values
from leanlstm.nn.layers.ranks import Claim, share_budget
from leanlstm.nn.train.factor_steps import Factors
from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import DOWN, UP, has_factors, is_factored, matrices_of, shape_of
from leanlstm.pytorch.tapping import tapped
from leanlstm.pytorch.weights import effective_weights, matrix_names, read_whole

SAVING = 3  # the factors take at most a third of the multiply-adds of the matrices that they replace


class Decomposition:
    """Stands for the matrices of `model` that are to become factors: the trainable ones, in layers that have none."""

    def __init__(self, model: nn.Module, include: Patterns = None) -> None:
        layers = extend_layers(model, include)
        matrices = {name: _trainable_dense(layer) for name, layer in layers.items()}
        check_factorable(model, layers, matrices)
        self._layers = {name: layer for name, layer in layers.items() if matrices[name]}
        self._matrices = [(name, matrix) for name in self._layers for matrix in matrices[name]]
        self.grams: dict[tuple[str, str], Tensor] = {}
        self.pulls: dict[tuple[str, str], float] = {}

    def __bool__(self) -> bool:
        return bool(self._matrices)

    def factors(self) -> list[Factors]:
        """Those that the switch has made."""
        made = [(self._layers[name], matrix) for name, matrix in self._matrices]
        return [(getattr(at, name + DOWN), getattr(at, name + UP)) for at, name in made if is_factored(at, name)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what reaches each matrix in the calls that are made inside."""
        with tapped(self._layers) as calls:
            yield
        for name, layer in self._layers.items():
            with suppress(ValueError):  # weights that are not finite are named where training meets them
                observer, matrices = (
                    Observer({"": read_whole(layer, effective_weights(layer), name)}),
                    matrix_names(layer),
                )
                for key, gram, _ in observer.grams({"": calls[name]}):
                    self.grams[name, matrices[key]] = (
                        self.grams.get((name, matrices[key]), 0) + torch.tensor(gram).float()
                    )

    def note_gradients(self) -> None:
        for name, matrix in self._matrices:
            weight = compat.parameters(self._layers[name]).get(matrix)
            if weight is not None and weight.grad is not None:
                pull = float(weight.grad.float().square().mean())
                self.pulls[name, matrix] = self.pulls.get((name, matrix), 0) + pull

    def apply(self, team: Team, *, settled: bool) -> str:
        """Makes the switch, at the leader's ranks, and says what it did.

        Once the loss has `settled`, a matrix's squared gradient tells what an error in it adds to the loss.
        """
        by_loss = settled and all(0 < self.pulls.get(key, 0) < torch.inf for key in self._matrices)
        spectra, claims = {}, {}
        for key in self._matrices:
            name, matrix = key
            inputs = shape_of(self._layers[name], matrix)[1]
            gram = team.add_up(self.grams.get(key, torch.zeros(inputs, inputs, device="cpu")))
            known = gram.double().numpy() if gram.any() and gram.isfinite().all() else None
            spectra[key] = Spectrum(finite_values(self._layers[name], name, matrix), known)
            values = spectra[key].values ** (2 if by_loss else 1)
            worth = self.pulls[key] * values.sum() if by_loss else 1.0
            claims[key] = Claim(*shape_of(self._layers[name], matrix), values, worth)
        before = sum(claim.outputs * claim.inputs for claim in claims.values())
        chosen = team.agree([(*key, rank) for key, rank in share_budget(claims, before // SAVING).items()])
        ranks = {(name, matrix): rank for name, matrix, rank in chosen}
        for (name, matrix), rank in ranks.items():
            # A second SVD balances the factors by their weights and not by their inputs, so that they learn alike.
            factorise(self._layers[name], matrix, spectra[name, matrix].truncated(rank).dense(), rank)
        after = sum(claim.cost(ranks.get(key, claim.outputs)) for key, claim in claims.items())
        listed = ", ".join(f"{qualified(*key)} {ranks.get(key, 'dense')}" for key in claims)
        return f"ranks: {listed}; {after:,} multiply-adds a step in place of {before:,}"


def _trainable_dense(layer: nn.RNNBase) -> list[str]:
    if has_factors(layer) or not any(weight.requires_grad for weight in layer.parameters()):
        return []
    weights = {matrix: compat.parameters(layer).get(matrix) for matrix in matrices_of(layer)}
    return [matrix for matrix, weight in weights.items() if weight is None or weight.requires_grad]
