"""What fine-tuning raises to a search."""


class RecoveryError(RuntimeError):
    """Fine-tuning cannot go on. The search carries on without it, and passes the reason to the user."""


def refuse_class(loss: object) -> None:
    """Called with an output and a target, a class of loss would take those for its options."""
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}; pass an instance of it, as in {loss.__name__}()")
