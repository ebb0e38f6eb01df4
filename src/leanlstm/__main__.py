"""`python -m leanlstm` is the `leanlstm` command."""

from leanlstm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
