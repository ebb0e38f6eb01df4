"""A model of each framework as a search sees it."""
