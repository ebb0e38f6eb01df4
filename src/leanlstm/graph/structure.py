"""A graph as values, and as a file describes it. See docs/file-format.md."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from leanlstm.core.arrays import Array
from leanlstm.core.network import Part

LOOPS = ("scan", "while")


class Port(NamedTuple):
    """An input or an output. A size is None where it is open, and the shape is None where it is unknown."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None


class Node(NamedTuple):
    """Values are numbers, and an absent input is None. Axes and the like are inputs too. `label` is for messages.

    `branches` are the two of an "if", or the body of a loop. A "scan" takes its steps, the number of values that it
    carries, their first values, and sequences, of which each step gets a row. It gives the last of the carried values,
    and a sequence of each further result. A "while" takes the most steps and the carried values, of which the first
    says whether to go on.
    """

    op: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    label: str = ""
    part: str | None = None
    branches: tuple["Block", ...] = ()

    @property
    def reads(self) -> set[int]:
        """Its inputs, and what its blocks read from outside."""
        return {each for each in self.inputs if each is not None}.union(*(each.reads for each in self.branches))


class Block(NamedTuple):
    """Nodes in the order in which they run, and the values that they give. A loop gives its body the arguments."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    arguments: tuple[int, ...] = ()

    @property
    def reads(self) -> set[int]:
        """From outside."""
        own = {*self.arguments, *(value for node in self.nodes for value in node.outputs)}
        return set(self.results).union(*(node.reads for node in self.nodes)) - own

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for branch in node.branches:
                yield from branch.walk()


@dataclass(frozen=True, eq=False)
class Graph:
    """The inputs are the first values. Inside, a value is float32, or int64 for all whole numbers and flags."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: Mapping[int, Array]
    body: Block
    parts: Mapping[str, Part]

    def with_parts(self, parts: Mapping[str, Part]) -> Self:
        """Those of `parts` that it has, in place of its own."""
        return replace(self, parts={name: parts.get(name, part) for name, part in self.parts.items()})

    def renumbered(self, numbers: Mapping[int, int]) -> Self:
        def values(of: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(map(numbers.get, of))

        def block(of: Block) -> Block:
            return Block(tuple(map(node, of.nodes)), values(of.results), values(of.arguments))

        def node(of: Node) -> Node:
            return of._replace(
                inputs=values(of.inputs), outputs=values(of.outputs), branches=tuple(map(block, of.branches))
            )

        return replace(
            self, constants={numbers[key]: each for key, each in self.constants.items()}, body=block(self.body)
        )

    def describe(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """All but the parts' weights, as JSON and the arrays that it names."""
        numbers = {name: number for number, name in enumerate(self.parts)}

        def block(of: Block) -> dict[str, Any]:
            entry = {"nodes": list(map(node, of.nodes)), "results": of.results}
            return entry | ({"arguments": of.arguments} if of.arguments else {})

        def node(of: Node) -> dict[str, Any]:
            entry: dict[str, Any] = {"op": of.op, "label": of.label, "inputs": of.inputs, "outputs": of.outputs}
            entry |= {} if of.part is None else {"part": numbers[of.part]}
            return entry | ({"branches": list(map(block, of.branches))} if of.branches else {})

        entry = {
            "inputs": [each._asdict() for each in self.inputs],
            "outputs": [each._asdict() for each in self.outputs],
            "constants": [{"value": value, "array": f"graph/{value}"} for value in self.constants],
            "parts": list(self.parts),
            "body": block(self.body),
        }
        return entry, {f"graph/{value}": array for value, array in self.constants.items()}

    @classmethod
    def described(cls, entry: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """From an `entry` that the native loader has checked. It has no parts yet."""

        def block(of: Mapping[str, Any]) -> Block:
            return Block(tuple(map(node, of["nodes"])), tuple(of["results"]), tuple(of.get("arguments", ())))

        def node(of: Mapping[str, Any]) -> Node:
            part = entry["parts"][of["part"]] if "part" in of else None
            branches = tuple(map(block, of.get("branches", ())))
            return Node(of["op"], tuple(of["inputs"]), tuple(of["outputs"]), of["label"], part, branches)

        constants = {each["value"]: arrays[each["array"]] for each in entry["constants"]}
        return cls(ports_of(entry["inputs"]), ports_of(entry["outputs"]), constants, block(entry["body"]), {})


def ports_of(entries: list[dict[str, Any]]) -> tuple[Port, ...]:
    return tuple(Port(e["name"], e["dtype"], None if e["shape"] is None else tuple(e["shape"])) for e in entries)
