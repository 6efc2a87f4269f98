"""The result of one check, and how an exception becomes such a result without naming the user or the machine."""

import getpass
import re
import socket
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cst_d2.utils.errors import UserError

type Verdict = tuple[bool, str]
"""Whether a check has passed, and one line that says what it has measured."""

_FOLDERS = re.compile(r"(?<![\w/:.])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\"]+)+[/\\]")  # an absolute path, less its last part
_IP_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")
_MOST_CHARACTERS = 600  # of an exception's message. A longer one loses its middle.


@dataclass(frozen=True)
class Check:
    """One line of the doctor's report. The fields are the keys of its JSON."""

    name: str
    ok: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok' if self.ok else 'FAILED':<8}{self.name}: {self.detail}"


def run_check(name: str, examine: Callable[[], Verdict]) -> Check:
    """Returns the verdict of `examine` as a check. An exception fails this check, and does not stop the others."""
    try:
        with warnings.catch_warnings(action="ignore"):  # a warning would show a path
            return Check(name, *examine())
    except UserError as error:
        return Check(name, False, anonymous_line(str(error)))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return Check(name, False, f"{type(error).__name__} at {places}: {anonymous_line(str(error))}")


def anonymous_line(message: str) -> str:
    """Returns another program's message as one short line, without folders, addresses, or the user's or host's name."""
    host = socket.gethostname()
    stand_ins = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no name and no home
        stand_ins[getpass.getuser()] = "USER"
        message = re.sub(re.escape(str(Path.home())) + r"(?=[/\\])", "/home", message)  # it may hold spaces
    message = _FOLDERS.sub("", message)
    message = _IP_ADDRESS.sub("ADDRESS", message)
    for name, stand_in in stand_ins.items():
        message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", stand_in, message)

    line = " ".join(message.split())
    half = _MOST_CHARACTERS // 2
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:half]} ... {line[-half:]}"
