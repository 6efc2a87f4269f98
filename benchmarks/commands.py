#!/usr/bin/env python
"""Times the commands and the Python calls on a small input and on ten times that, each beside its peer. For Linux.

Every job is a fresh process on two cores, so start-up counts. The table is Markdown.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import file_rows
import predict_rows
import run_rows
from rows import Cost, Inputs, Row, command, measure
from tabulate import tabulate

ROWS = {row.name: row for module in (file_rows, predict_rows, run_rows) for row in module.ROWS}
_MOST_GROWTH = 11
_HEADINGS = "Row", "Smaller input", "Seconds", "Peak MB", "Growth of each", "Peer", "Its seconds", "Ratio", "Target"


def costs(row: Row, run: Path, photos: list[Path], scale: int, by_cpu: bool) -> list[Cost]:
    """Ours, and the peer's if there is one."""
    with tempfile.TemporaryDirectory() as scratch:
        found = [measure(job) for job in row.jobs(Inputs(run, photos, Path(scratch), scale)) if job]
    return [each._replace(seconds=each.cpu_seconds) for each in found] if by_cpu else found


def cells(row: Row, sizes: list[list[Cost]]) -> list[str]:
    """A line of the table, from the costs at each size. The target is for the larger input."""
    ours, peers = [own for own, *_ in sizes], [each for _, *others in sizes for each in others]
    ratios = [own.seconds / peer.seconds for own, peer in zip(ours, peers, strict=False)]
    growth = [ours[1].seconds / ours[0].seconds, ours[1].megabytes / ours[0].megabytes] if row.grows else []
    return [
        f"`{row.name}`",
        row.size,
        " → ".join(f"{each.seconds:.1f}" for each in ours),
        " → ".join(f"{each.megabytes:,.0f}" for each in ours),
        ", ".join(f"{each:.1f}×" + " **missed**" * (each > _MOST_GROWTH) for each in growth),
        row.peer,
        " → ".join(f"{each.seconds:.1f}" for each in peers),
        " → ".join(f"{each:.2f}" for each in ratios),
        f"{row.target:g}" + " **missed**" * (ratios[-1] > row.target) if row.target and ratios else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run of the default model with two teachers")
    parser.add_argument("photos", type=Path, help="a folder with at least 200 JPEG photos, at any depth")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it hides what a second core gains")
    args = parser.parse_args()
    if not (photos := sorted(args.photos.resolve().rglob("*.jpg"))):
        parser.error(f"{args.photos} has no .jpg file")
    measure(command("--help"))  # so that no row pays for a cold disk
    lines = []
    for row in map(ROWS.__getitem__, args.rows):
        sizes = [costs(row, args.run.resolve(), photos, scale, args.cpu_time) for scale in (1, 10)[: 1 + row.grows]]
        lines.append(cells(row, sizes))
        print(*filter(None, lines[-1]), sep=" | ", file=sys.stderr, flush=True)
    print(tabulate(lines, _HEADINGS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
