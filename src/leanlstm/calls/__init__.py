"""Calls of a model of any framework: their inputs and outputs, what reaches each layer, and whether two agree."""
