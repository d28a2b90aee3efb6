"""The package's status output, which goes through the standard `logging` module."""

import logging
import sys

PACKAGE_LOGGER_NAME = "swin_jax"


class ConsoleHandler(logging.Handler):
    """Writes status lines to stdout and warnings to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # slow to import

        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        prefix = f"{record.levelname.lower()}: " if is_warning else ""
        # Taking tqdm's default lock would start a resource tracker process.
        tqdm.write(prefix + self.format(record), stream, nolock=True)
        stream.flush()


def get_logger(module_name: str) -> logging.Logger:
    """Returns a module's logger. Unless the program has configured the package's, it prints."""
    return logging.getLogger(module_name)


def _configure_package_logger() -> None:
    logger = logging.getLogger(PACKAGE_LOGGER_NAME)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(ConsoleHandler())
        logger.propagate = False  # absl and Colab add root handlers, which would repeat each line


_configure_package_logger()
