"""Context managers that change process-wide state, and restore it on exit."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str] = {}) -> Iterator[None]:
    """Set the environment `variables`. On exit, also undo any changes that libraries made."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original.items() - os.environ.items())


@contextmanager
def suppress_logs_below_error(logger_name: str) -> Iterator[None]:
    """Drop the records of the logger `logger_name` below the level ERROR."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    logger.addFilter(is_error)  # some libraries set their level again
    try:
        yield
    finally:
        logger.removeFilter(is_error)
        logger.setLevel(level)


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Make importing the module `name` fail, so that a library skips an optional dependency."""
    is_hidden = name not in sys.modules
    if is_hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[name]
