def outputs(host, sample):
    """The arrays that a search's host finds in what its working model returns."""
    return list(host.arrays(host.output(sample)).values())
