"""PyTorch's private names are behind one module."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import leanlstm
from leanlstm.pytorch import compat


def test_no_other_module_uses_a_private_name_of_pytorch():
    owners = torch, torch._C, nn.LSTM(1, 1), torch.zeros(1), torch.zeros(1).untyped_storage(), nn.modules.module
    private = {name for owner in owners for name in dir(owner) if name.startswith("_") and not name.startswith("__")}
    found = []
    for path in Path(leanlstm.__file__).parent.rglob("*.py"):
        if path.name == "compat.py" or (
            "import torch" not in (text := path.read_text("utf-8")) and "from torch" not in text
        ):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self":
                found.append((path.name, node.attr))
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("torch")
                and "._" in ast.unparse(node).replace("import ", ".")
            ):
                found.append((path.name, node.module))
    assert not found


def test_a_name_that_a_release_lacks_is_named_in_the_error():
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._gone, which PyTorch \d.* lacks"):
        compat._function("_C._gone")()
    with pytest.raises(RuntimeError, match="needs the attribute _flat_weights of Linear"):
        compat.flat_weights(nn.Linear(1, 1))
    assert compat._function("_gone.inner", len) is len
