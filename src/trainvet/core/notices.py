"""Telling the user why nothing happens for a while."""

from trainvet.core.urls import without_secrets


def notify(message: str) -> None:
    """Log a warning, which goes to stderr unless the caller has set up logging."""
    import logging

    logging.getLogger("trainvet").warning("trainvet: %s", without_secrets(message))
