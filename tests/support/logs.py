import logging
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


@contextmanager
def lightning_logging_to(stream):
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.enter_context(patch.object(logger, "handlers", [logging.StreamHandler(stream)]))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
        yield
