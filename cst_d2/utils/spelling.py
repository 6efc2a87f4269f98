"""Suggests the right name for a mistyped one."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from cst_d2.utils.errors import UserError


def did_you_mean(name: str, known_names: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the known name that is nearest to `name`, or "" if none is near."""
    by_lower_case = {known.lower(): known for known in known_names}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def require_one_of(subject: str, name: str, known_names: Collection[str]) -> None:
    """Raises a `UserError` unless `name` is known. Its message starts with `subject`, such as "The model"."""
    if name not in known_names:
        choices = ", ".join(known_names)
        raise UserError(f"{subject} must be one of {choices}, not {name!r}.{did_you_mean(str(name), known_names)}")
