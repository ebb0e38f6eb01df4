"""Keras's attention layers. Their inputs are the query, the value and perhaps a key."""

import math
from typing import Any

from leanlstm.formats.keras.flows import MASKED_LOGIT, Flow, Sizes, Translator, Use
from leanlstm.formats.keras.settings import UnsupportedError
from leanlstm.graph import layers


def _operands(use: Use) -> list[Flow]:
    """The query, the value and the key."""
    if [each.rank for each in use.inputs] not in ([3, 3], [3, 3, 3]):
        raise UnsupportedError("it needs two or three inputs of three axes")
    return [use.g.cast(each, "float32") for each in (*use.inputs[:2], use.inputs[-1])]


def _shares(use: Use, scores: int, live: int | None = None) -> int:
    """The softmax over the keys that are `live`, and that do not lie ahead if the call is causal."""
    g = use.g
    if use.switches.get("use_causal_mask"):
        ones = g("expand", g.constant(1), layers.sizes(g, scores, -2, layers.LAST))
        earlier = layers.triangle(g, ones, g.constant(0), upper=False)
        live = earlier if live is None else g("minimum", live, earlier)
    if live is None:
        return g("softmax", scores, g.constant(-1))
    shares = g("softmax", g("where", live, scores, MASKED_LOGIT), g.constant(-1))
    return g("where", live, shares, 0.0) if use.version.release >= (3, 16) else shares  # where no key is live


def _attended(use: Use, scores: int) -> Flow:
    g, (query, value, _) = use.g, _operands(use)
    live = None if value.mask is None else g("unsqueeze", use.flags(value.mask, 2), [1])
    y = g("matmul", _shares(use, scores, live), value.value)
    if query.mask is not None:
        y = g("where", g("unsqueeze", use.flags(query.mask, 2), [2]), y, 0.0)
    return Flow(y, 3, query.mask)


def _sums(use: Use) -> int:
    """Of each query and each key."""
    query, _, key = _operands(use)
    return use.g("add", use.g("unsqueeze", query.value, [2]), use.g("unsqueeze", key.value, [1]))


def _attention(use: Use, *, use_scale: bool = False, score_mode: str = "dot") -> Flow:
    use.require("score_mode", score_mode, "dot", "concat")
    g, (query, _, key), scale = use.g, _operands(use), use.weight() if use_scale else 1.0
    if score_mode == "dot":
        return _attended(use, g("multiply", g("matmul", query.value, g("transpose", key.value, [0, 2, 1])), scale))
    scores = g("squeeze", g("sum", g("tanh", g("multiply", _sums(use), scale)), [3]), [3])
    return _attended(use, g("multiply", scores, use.weight()))


def _additive(use: Use, *, use_scale: bool = True) -> Flow:
    g = use.g
    terms = g("multiply", g("tanh", _sums(use)), use.weight() if use_scale else 1.0)
    return _attended(use, g("squeeze", g("sum", terms, [3]), [3]))


def _multi_head(
    use: Use,
    *,
    num_heads: int,
    key_dim: int,
    value_dim: int | None = None,
    use_bias: bool = True,
    use_gate: bool = False,
    output_shape: Sizes | None = None,
    attention_axes: Sizes | None = None,
    query_shape: Any = None,
    key_shape: Any = None,
    value_shape: Any = None,
) -> Flow:
    use.require("attention_axes", attention_axes, None, [1], 1)
    use.require("use_gate", use_gate, False)
    g, operands = use.g, _operands(use)
    if any(each.mask is not None for each in operands):
        raise UnsupportedError("it is given a mask, and what it puts out on masked steps depends on Keras's backend")

    def projected(role: str, x: int, summed: int) -> int:
        """By the kernel whose first `summed` axes are the input's."""
        kernel, bias = use.weight(role), use.weight(role).ravel() if use_bias else None
        matrix = kernel.reshape(math.prod(kernel.shape[:summed]), -1).T
        y = layers.linear(g, f"{use.name}/{role}", x, matrix, bias)
        return g("reshape", y, [0, 0, *kernel.shape[summed:]], None)

    query, value, key = map(projected, ("query", "value", "key"), (each.value for each in operands), [1] * 3)
    query = g("transpose", g("multiply", query, 1 / math.sqrt(key_dim)), [0, 2, 1, 3])
    shares = _shares(use, g("matmul", query, g("transpose", key, [0, 2, 3, 1])))
    heads = g("transpose", g("matmul", shares, g("transpose", value, [0, 2, 1, 3])), [0, 2, 1, 3])
    rank = 2 + len(output_shape) if isinstance(output_shape, list) else 3
    return Flow(projected("output", g("reshape", heads, [0, 0, -1], None), 2), rank)


ATTENTION: dict[str, Translator] = {
    "Attention": _attention,
    "AdditiveAttention": _additive,
    "MultiHeadAttention": _multi_head,
}
