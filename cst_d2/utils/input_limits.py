"""How large an input may be. docs/limits.md states these."""

from pathlib import Path

import yaml

from cst_d2.utils.errors import UserError

MOST_PIXELS = 178_956_970  # as in Pillow
MOST_LEVELS = 100  # of YAML and XML
_MEGABYTES = {".json": 4000, ".xml": 16, ".yaml": 4, ".yml": 4}
_OTHER_MEGABYTES = 256  # lists of images, YOLO labels
_MOST_UNFOLDED = 8_000_000  # letters of YAML, with its aliases written out


def read_limited(file: Path, megabytes: int | None = None) -> bytes:
    most = megabytes or _MEGABYTES.get(file.suffix.lower(), _OTHER_MEGABYTES)
    if (size := file.stat().st_size / 1e6) > most:
        raise UserError(f"{file} has {size:,.0f} MB, and the limit for such a file is {most:,} MB.")
    return file.read_bytes()


def read_yaml_text(file: Path) -> bytes:
    """The content, if it is not nested too deeply and its aliases do not multiply it."""
    content = read_limited(file)
    anchored: dict[str | None, int] = {}
    around: list[tuple[str | None, int]] = []  # each open list or mapping's anchor, and the length before it
    length = 0
    for event in yaml.parse(content, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            length += anchored.get(event.anchor, _MOST_UNFOLDED)  # or else it lies inside what it repeats
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value)
            length += 1 + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            around.append((event.anchor, length))
            length += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = around.pop()
            anchored[anchor] = length - before
        if len(around) > MOST_LEVELS:
            raise UserError(f"{file} is nested more than {MOST_LEVELS} levels deep.")
        if length > _MOST_UNFOLDED:
            raise UserError(
                f"{file} has an alias that is undefined, or that makes it over {_MOST_UNFOLDED:,} letters long."
            )
    return content
