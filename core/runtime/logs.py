"""Loggers under the name `greyreid`, and the console handler that the command line installs."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from greyreid.core.runtime.errors import escape_control_characters
from greyreid.core.runtime.progress import is_first_rank


def get_logger(name: str) -> logging.Logger:
    """Return the logger `name`. It emits only on rank 0, with control characters escaped."""
    logger = logging.getLogger(name)
    logger.addFilter(_filter_record)
    return logger


@contextmanager
def log_to_console() -> Iterator[None]:
    """Write greyreid's records of level INFO and above to standard error, within the block."""
    logger, handler = logging.getLogger("greyreid"), _ConsoleHandler()
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A dependency's root handler would repeat each record.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def _filter_record(record: logging.LogRecord) -> bool:
    record.msg = escape_control_characters(record.getMessage() if record.args else record.msg)
    record.args = None
    return is_first_rank()


class _ConsoleHandler(logging.Handler):
    """Writes through tqdm, so that a message does not overwrite a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
