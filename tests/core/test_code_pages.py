"""Whatever is printed fits the encoding of standard output, such as a code page of Windows."""

import io
import sys

import pytest
import torch

import leanlstm
from leanlstm.cli import main


class Named(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.add_module(name, torch.nn.LSTM(8, 32))

    def forward(self, x):
        return next(self.children())(x)[0]


def printed_objects(name):
    torch.manual_seed(0)
    model, samples = Named(name).eval(), list(torch.randn(12, 5, 1, 8))
    result = leanlstm.optimize(model, samples, techniques=["precision"], minutes=0.1)
    return result, leanlstm.inspect(model, samples[0]), leanlstm.inspect(result.model)


def test_our_own_words_are_ascii():
    result, *others = printed_objects("lstm")
    for each in (result, result.plan, result.notes, *others):
        assert str(each).isascii()


def test_names_are_escaped_where_the_encoding_lacks_them(monkeypatch, tmp_path):
    objects = printed_objects("层é")
    leanlstm.save(leanlstm.accelerate(Named("层é")), path := tmp_path / "fast.safetensors")
    for encoding, shown in {"utf-8": "层é", "cp1252": "\\u5c42é", "cp932": "\\u5c42\\xe9", "gbk": "层é"}.items():
        monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
        print(*objects)
        assert main(["inspect", str(path)]) == 0
        assert shown in stream.buffer.getvalue().decode(encoding)
        with pytest.raises(SystemExit):
            main(["optimize", "--help"])
