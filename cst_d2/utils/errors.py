"""The exceptions that stand for a user's mistake and for a request to stop, and how a command ends on them."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can put right. The message names the file or setting, and the cause."""


class Stopped(BaseException):
    """A signal has ended the job.

    Attributes:
        number: The signal's number.
        saved: The step of the checkpoint from which the run can be resumed, if there is one.
    """

    def __init__(self, number: int, saved: int | None = None) -> None:
        super().__init__(number, saved)
        self.number = number
        self.saved = saved

    def __str__(self) -> str:
        saved = f" Step {self.saved} is saved: resume the run to go on from there." if self.saved is not None else ""
        return f"Stopped by {signal.Signals(self.number).name}.{saved}"


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turns a mistake, a file that the system refuses, or a signal into one message and a non-zero status."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (Stopped, KeyboardInterrupt) as signalled:
        stop = signalled if isinstance(signalled, Stopped) else Stopped(signal.SIGINT)
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.number)
