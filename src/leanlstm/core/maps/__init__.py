"""Linear maps, and the factors that they are chains of."""
