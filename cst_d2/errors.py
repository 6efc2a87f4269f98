"""The one exception that stands for a user's mistake, and how a command ends on it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can put right. The message names the file or setting, and the cause."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn a mistake, or a file that the system refuses, into one message and a non-zero status."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
