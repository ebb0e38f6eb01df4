"""A whole model: plain operators, and those that run a network or an affine map."""

from leanlstm.graph.structure import Block, Graph, Node, Port

__all__ = ["Block", "Graph", "Node", "Port"]
