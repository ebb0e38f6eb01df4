"""For the public functions that take many kinds of source, which code does the work for each."""
