"""Modules that pickles of an earlier release name, and that have moved since. Importing one gives what it held."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {  # a package stands for all that it holds, unless a longer name is listed
    "leanlstm.adapters": "leanlstm.formats",
    "leanlstm.adapters.inspection": "leanlstm.inspection.layers",
    "leanlstm.adapters.verdict": "leanlstm.inspection.verdict",
    "leanlstm.adapters.pytorch": "leanlstm.pytorch",
    "leanlstm.adapters.pytorch.accelerator": "leanlstm.pytorch.patching.accelerator",
    "leanlstm.adapters.pytorch.classes": "leanlstm.pytorch.patching.classes",
    "leanlstm.adapters.pytorch.fronts": "leanlstm.pytorch.patching.fast_modules",
    "leanlstm.adapters.pytorch.idle": "leanlstm.pytorch.patching.no_ops",
    "leanlstm.adapters.pytorch.keeping": "leanlstm.nn.layers.memory_modes",
    "leanlstm.adapters.pytorch.lookup": "leanlstm.pytorch.patching.embedding",
    "leanlstm.adapters.pytorch.skipping": "leanlstm.nn.layers.skipping",
    "leanlstm.adapters.pytorch.watch": "leanlstm.pytorch.patching.watch",
    "leanlstm.core.container": "leanlstm.core.format.container",
    "leanlstm.core.detector": "leanlstm.core.maps.detector",
    "leanlstm.core.factors": "leanlstm.core.maps.factors",
    "leanlstm.core.graph": "leanlstm.graph",
    "leanlstm.core.linear_map": "leanlstm.core.maps.linear_map",
    "leanlstm.nn.layer": "leanlstm.nn.layers.recurrent",
}
NAMES = {"Keeping": "MemoryMode", "Front": "FastModule"}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (known := [each for each in MODULES if f"{name}.".startswith(f"{each}.")]):
            return None
        old = max(known, key=len)
        return ModuleSpec(name, self, loader_state=MODULES[old] + name.removeprefix(old), is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        place = module.__spec__.loader_state

        def find(name: str) -> Any:
            if name.startswith("__"):  # tools ask every module for these
                raise AttributeError(name)
            return getattr(importlib.import_module(place), NAMES.get(name, name))

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(MovedModules())
