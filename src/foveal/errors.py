"""The errors that a user can cause. Each message names the file or argument, and the cure."""

from foveal.text import printable

__all__ = ["BackendError", "ConfigError", "DatasetError", "FovealError", "ModelError"]


class FovealError(Exception):
    """A mistake in the input. The command line prints its message and exits with status 2."""

    def __str__(self) -> str:
        return printable(super().__str__())  # A path in it may hold any bytes.


class ConfigError(FovealError, ValueError):
    """An argument or setting is unknown, out of range, or at odds with another."""


class DatasetError(FovealError, ValueError):
    """Data is missing, unreadable, or laid out in a way that has no single meaning."""


class ModelError(FovealError, ValueError):
    """A model folder or checkpoint cannot be read or written."""


class BackendError(FovealError, RuntimeError):
    """The backend that was asked for cannot run this call."""
