"""A rank's log records go to the handlers that the caller has, at the caller's levels."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple


class Setting(NamedTuple):
    name: str
    level: int
    propagate: bool
    handled: bool


def settings() -> list[Setting]:
    """PyTorch's loggers are left out: a rank has set them up as the caller did, from TORCH_LOGS."""
    named = list(logging.root.manager.loggerDict.items())
    loggers = [
        (name, logger)
        for name, logger in [("", logging.root), *named]
        if isinstance(logger, logging.Logger) and name.partition(".")[0] != "torch"
    ]
    found = [Setting(name, each.level, each.propagate, _prints(each)) for name, each in loggers]
    return [each for each in found if each.level or each.handled or not each.propagate]


def _prints(logger: logging.Logger) -> bool:
    return any(not isinstance(h, logging.NullHandler | _Forward) for h in logger.handlers)


class _Forward(logging.Handler):
    def __init__(self, logger: logging.Logger, send: Callable[..., None]) -> None:
        super().__init__()
        self.logger, self.send = logger, send

    def emit(self, record: logging.LogRecord) -> None:
        if _prints(self.logger):  # The rank has added a handler of its own.
            return
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            self.send("log", logger=self.logger.name, fields=fields)
        except Exception:
            self.handleError(record)


class Follower:
    """A rank takes over only what has changed in the caller, and so keeps what it set itself."""

    def __init__(self, send: Callable[..., None]) -> None:
        self.send, self.followed = send, set[Setting]()
        configure = logging.basicConfig

        @functools.wraps(configure)
        def basic_config(**options: Any) -> None:  # It does nothing while the root has a handler.
            _stop_forwarding(logging.root)
            configure(**options)

        logging.basicConfig = basic_config

    def follow(self, wanted: list[Setting]) -> None:
        for setting in set(wanted) - self.followed:
            logger = logging.getLogger(setting.name)
            if logger.level != setting.level:  # Setting it visits every logger that there is.
                logger.setLevel(setting.level)
            logger.propagate = setting.propagate
            _stop_forwarding(logger)
            if setting.handled:
                logger.addHandler(_Forward(logger, self.send))
        self.followed = set(wanted)


def _stop_forwarding(logger: logging.Logger) -> None:
    logger.handlers = [each for each in logger.handlers if not isinstance(each, _Forward)]


def handle(rank: int, logger: str, fields: dict[str, Any]) -> None:
    """The caller's half. A format may use ``%(rank)s``."""
    record = logging.makeLogRecord({"rank": rank} | fields)
    if record.levelno > logging.root.manager.disable:
        for handler in logging.getLogger(logger).handlers:
            if record.levelno >= handler.level:
                handler.handle(record)
