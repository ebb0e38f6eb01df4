"""Modules that pickles of an earlier release name, and that have moved since. Importing one gives what it held."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {
    "leanlstm.adapters.pytorch.accelerator": "leanlstm.adapters.pytorch.patching.accelerator",
    "leanlstm.adapters.pytorch.classes": "leanlstm.adapters.pytorch.patching.classes",
    "leanlstm.adapters.pytorch.fronts": "leanlstm.adapters.pytorch.patching.fast_modules",
    "leanlstm.adapters.pytorch.idle": "leanlstm.adapters.pytorch.patching.no_ops",
    "leanlstm.adapters.pytorch.keeping": "leanlstm.nn.layers.memory_modes",
    "leanlstm.adapters.pytorch.lookup": "leanlstm.adapters.pytorch.patching.embedding",
    "leanlstm.adapters.pytorch.skipping": "leanlstm.nn.layers.skipping",
    "leanlstm.adapters.pytorch.watch": "leanlstm.adapters.pytorch.patching.watch",
    "leanlstm.core.container": "leanlstm.core.format.container",
    "leanlstm.core.detector": "leanlstm.core.maps.detector",
    "leanlstm.core.factors": "leanlstm.core.maps.factors",
    "leanlstm.core.linear_map": "leanlstm.core.maps.linear_map",
    "leanlstm.nn.layer": "leanlstm.nn.layers.recurrent",
}
NAMES = {"Keeping": "MemoryMode"}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(MODULES[module.__name__])

        def find(name: str) -> Any:
            return getattr(moved, NAMES.get(name, name))

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(MovedModules())
