"""How far a figure from few measurements can be from the truth."""


def student_factor(degrees: int) -> float:
    """The standard errors that make a 95% interval, with that many degrees of freedom: Student's t, to within 1%."""
    return 1.96 + 2.37 / degrees + 2.82 / degrees**2 + 2.56 / degrees**3 + 1.59 / degrees**4 + 1.4 / degrees**5
