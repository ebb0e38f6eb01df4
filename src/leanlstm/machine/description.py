"""A machine as plain values, so that a decision made for one can be repeated anywhere."""

import json
import math
from dataclasses import asdict, dataclass

from leanlstm.core import PRECISIONS


@dataclass(frozen=True)
class Level:
    """A place where weights can sit: "L1", "L2", "L3" or "memory".

    Args:
        nbytes: the weights that it holds for all threads together, or None for memory. For a shared cache this is
            measured, since a virtual machine is told of a whole socket's and gets a part.
        bytes_per_second: the rate of a one-row float32 product whose weights sit there.
    """

    name: str
    nbytes: int | None
    bytes_per_second: float

    def __post_init__(self) -> None:
        _check_positive(f"the rate of {self.name}", self.bytes_per_second)
        if self.nbytes is not None:
            _check_positive(f"the size of {self.name}", self.nbytes)


@dataclass(frozen=True)
class Machine:
    """A CPU, and what leanlstm's own kernels reach on it with `threads` threads.

    Args:
        cores: those that this process may use, by its affinity and quota.
        caches: bytes of each data cache by name, as the system reports them; empty where it does not.
        levels: from the smallest cache to memory.
        multiply_adds_per_second: by precision, in a product with enough rows that arithmetic limits it.
        seconds_per_unit_step: the activations and the cell update of one unit, for one row and step.
        seconds_per_step: the fixed cost of one step of one cell.
        seconds_per_call: the fixed cost of a call from Python.
    """

    cpu: str
    instruction_set: str
    cores: int
    threads: int
    caches: dict[str, int]
    levels: tuple[Level, ...]
    multiply_adds_per_second: dict[str, float]
    seconds_per_unit_step: float
    seconds_per_step: float
    seconds_per_call: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "levels", tuple(self.levels))
        for name in ("cores", "threads", "seconds_per_unit_step", "seconds_per_step", "seconds_per_call"):
            _check_positive(name, getattr(self, name))
        for name, nbytes in self.caches.items():
            _check_positive(f"the size of {name}", nbytes)
        for precision in PRECISIONS:
            _check_positive(f"the rate of {precision}", self.multiply_adds_per_second.get(precision))
        sizes = [level.nbytes or math.inf for level in self.levels]
        if sizes[-1:] != [math.inf] or sizes != sorted(set(sizes)):
            raise ValueError("levels must grow in size and end with memory, whose size is None")

    def rate_of(self, precision: str) -> float:
        """In multiply-adds a second, also for the precisions that are not measured."""
        rates = self.multiply_adds_per_second
        return ({"int16": min(2 * rates["float32"], rates["int8"]), "dynamic": rates["int4"]} | dict(rates))[precision]

    def level_for(self, nbytes: int) -> Level:
        """The fastest level that holds `nbytes` of weights."""
        return next(level for level in self.levels if level.nbytes is None or nbytes <= level.nbytes)

    def seconds_to_read(self, nbytes: int) -> float:
        """The least time for one pass over `nbytes` of weights: each cache keeps as much of them as it can."""
        seconds, done = 0.0, 0
        for level in self.levels:
            held = min(nbytes, level.nbytes or nbytes)
            seconds += (held - done) / level.bytes_per_second
            done = held
        return seconds

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Machine":
        try:
            fields = json.loads(text)
            return cls(**{**fields, "levels": tuple(Level(**level) for level in fields["levels"])})
        except KeyError as error:
            raise ValueError(f"not a description of a machine: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"not a description of a machine: {error}") from None


def _check_positive(what: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{what} must be a positive number, not {value!r}")
