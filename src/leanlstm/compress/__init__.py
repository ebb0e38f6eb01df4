"""Rewrites of a linear map. They know nothing of instruction sets or frameworks."""

from leanlstm.compress.rewrite import check_rank, prune_map, quantise_map, rewrite_map, rewrite_part, shrinks

__all__ = ["check_rank", "prune_map", "quantise_map", "rewrite_map", "rewrite_part", "shrinks"]
