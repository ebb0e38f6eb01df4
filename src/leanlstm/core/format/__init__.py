"""How files are laid out and written. `leanlstm.core.files` is the way in."""
