"""Rewrites of a linear map. They know nothing of instruction sets or frameworks."""

from leanlstm.compress.rewrite import rewrite_map, rewrite_part

__all__ = ["rewrite_map", "rewrite_part"]
