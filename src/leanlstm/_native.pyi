import enum
from typing import Any, overload

PANEL_VECTORS: int
QUAD: int
LEVEL_OFFSET: int
LINE: int

def instruction_sets() -> list[tuple[str, int, bool, bool]]: ...
def look_up(ids: Any, table: int, entries: int, width: int, /) -> Any | None: ...

class Precision(enum.Enum):
    float32 = 0
    float16 = 1
    int8 = 2
    int4 = 3

class Factor:
    def __init__(
        self,
        precision: Precision,
        inputs: int,
        outputs: int,
        weights: int,
        scales: int,
        starts: int,
        /,
        *,
        steps: int = 0,
        diagonals: int = 0,
        first_blocks: int = 0,
        columns: int = 0,
        gates: bool = False,
    ) -> None: ...

class Memo:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        isa: str,
        map: list[Factor],
        bias: int,
        entries: int,
        keys: int,
        results: int,
        stride: int,
        slots: int,
        slot_count: int,
        /,
    ) -> None: ...

class Detector:
    def __init__(
        self, margin: float, profile_steps: float, stable_steps: float, peak_steps: float, peaks: int, threshold: int, /
    ) -> None: ...

class Curve(enum.Enum):
    sigmoid = 0
    tanh = 1
    relu = 2
    affine = 3
    leakyrelu = 4
    thresholdedrelu = 5
    scaledtanh = 6
    hardsigmoid = 7
    elu = 8
    softsign = 9
    softplus = 10

class Activation:
    def __init__(self, curve: Curve, alpha: float, beta: float, /) -> None: ...

class Variant:
    def __init__(
        self, gates: Activation, candidate: Activation, cell: Activation, clip: float, peepholes: int, coupled: bool, /
    ) -> None: ...

class Cell:
    def __init__(
        self,
        chains: list[list[Factor]],
        detector: Detector,
        variant: Variant | None,
        memo: Memo,
        bias: int,
        gate_bias: int,
        places: int,
        width: int,
        reverse: bool,
        chunk_rows: int,
        max_slices: int,
        thread_rows: int,
        /,
    ) -> None: ...

class Network:
    def __init__(
        self, isa: str, layers: list[list[Cell]], threads: int, parallel_rows: int, span_rows: int, /
    ) -> None: ...
    def run(self, x: object, y: object, h: object, c: object, memory: object, mask: object, starts: object) -> bool: ...
    def run_tensors(self, x: object, h: object, c: object, batch_first: bool) -> tuple[Any, Any, Any] | None: ...
    def step_tensors(self, x: object, h: object, c: object) -> tuple[Any, Any] | None: ...

class Affine:
    def __init__(
        self,
        isa: str,
        map: list[Factor],
        bias: int,
        exact: int,
        matrix: int,
        stride: int,
        places: int,
        inputs: int,
        threads: int,
        parallel_rows: int,
        /,
    ) -> None: ...
    def run(self, x: object, y: object) -> bool: ...
    def run_tensor(self, x: object) -> Any | None: ...

def compact_bytes(width: int, /) -> int: ...
def train_forward(isa: str, reverse: bool, chunk_steps: int, threads: int, arrays: dict[str, Any], /) -> None: ...
def train_backward(isa: str, reverse: bool, chunk_steps: int, threads: int, arrays: dict[str, Any], /) -> None: ...

class Port:
    def __init__(self) -> None: ...
    @property
    def number(self) -> int: ...
    def plug(self, network: Network) -> None: ...
    def tap(self) -> None: ...
    def untap(self) -> list[tuple[int, int, bytes, bytes, bytes, bytes]]: ...
