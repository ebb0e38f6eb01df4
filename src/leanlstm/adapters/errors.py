"""What an adapter raises to a search."""


class RecoveryError(RuntimeError):
    """Fine-tuning cannot go on. The search carries on without it, and passes the reason to the user."""
