"""Chooses a rewrite for every map, and proves the choice."""
