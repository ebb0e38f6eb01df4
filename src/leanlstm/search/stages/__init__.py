"""The stages of a search. `leanlstm.search.run` has their order."""
