"""Records are escaped and limited to rank 0, and the console handler is temporary."""

import logging

from greyreid.core.runtime.errors import format_item_list
from greyreid.core.runtime.logs import get_logger, log_to_console

logger = get_logger("greyreid.test")


def test_control_characters_are_escaped_for_any_handler(caplog):
    logger.warning("file %s", "a\x1b[2J\nb")
    logger.warning(format_item_list("100% of:", ["a\nb", "c"]))
    assert caplog.messages == [r"file a\x1b[2J\nb", "100% of:\n  a\\nb\n  c"]


def test_only_rank_zero_logs(caplog, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    logger.warning("from rank 1")
    monkeypatch.setenv("RANK", "0")
    logger.warning("from rank 0")
    assert caplog.messages == ["from rank 0"]


def test_console_handler_writes_to_stderr_and_is_removed(capsys):
    package_logger = logging.getLogger("greyreid")
    with log_to_console():
        logger.info("started")
        logger.warning("few images")
    assert capsys.readouterr() == ("", "started\nWarning: few images\n")
    assert not package_logger.handlers
    assert package_logger.level == logging.NOTSET and package_logger.propagate
