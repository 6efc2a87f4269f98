"""How large an input may be. docs/limits.md states these limits."""

from pathlib import Path

import yaml

from cst_d2.utils.errors import UserError

MOST_PIXELS = 178_956_970  # of an image, as in Pillow
MOST_LEVELS = 100  # of nesting, in YAML and XML
_MEGABYTES_BY_SUFFIX = {".json": 4000, ".xml": 16, ".yaml": 4, ".yml": 4}
_OTHER_MEGABYTES = 256  # for lists of images, tables and YOLO labels
_MOST_LETTERS = 8_000_000  # of YAML, with its aliases written out


def read_limited(file: Path, megabytes: int | None = None) -> bytes:
    """Return a file's content, or raise a UserError if it is larger than `megabytes` or than its suffix allows."""
    limit = megabytes or _MEGABYTES_BY_SUFFIX.get(file.suffix.lower(), _OTHER_MEGABYTES)
    size = file.stat().st_size / 1e6
    if size > limit:
        raise UserError(f"{file} has {size:,.0f} MB, and the limit for such a file is {limit:,} MB.")
    return file.read_bytes()


def read_yaml_text(file: Path) -> bytes:
    """Return a YAML file's content, or raise a UserError if it is nested too deeply or its aliases multiply it."""
    content = read_limited(file)
    letters = 0  # so far, if the aliases were written out
    letters_of_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # each list's or mapping's anchor, and the letters before it
    for event in yaml.parse(content, yaml.BaseLoader):
        match event:
            case yaml.AliasEvent():
                # An anchor that is not complete yet would contain its own alias, without end.
                letters += letters_of_anchor.get(event.anchor, _MOST_LETTERS)
            case yaml.ScalarEvent():
                letters_of_anchor[event.anchor] = 1 + len(event.value)
                letters += 1 + len(event.value)
            case yaml.CollectionStartEvent():
                open_collections.append((event.anchor, letters))
                letters += 1
            case yaml.CollectionEndEvent():
                anchor, letters_before = open_collections.pop()
                letters_of_anchor[anchor] = letters - letters_before
        if len(open_collections) > MOST_LEVELS:
            raise UserError(f"{file} is nested more than {MOST_LEVELS} levels deep.")
        if letters > _MOST_LETTERS:
            raise UserError(
                f"{file} has an alias that is undefined, or that makes it over {_MOST_LETTERS:,} letters long."
            )
    return content
