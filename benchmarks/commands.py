#!/usr/bin/env python
"""Times every command on a small input and on ten times that, and prints a Markdown table. For Linux.

Each job is a fresh process on two cores, so start-up counts. `setup` and `fetch` only download, and are left out, as is
the training of `demo`, which the row of `train` stands for.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import file_rows
import run_rows
from rows import Cost, Inputs, Row, command, measure
from tabulate import tabulate

ROWS = {row.name: row for row in file_rows.ROWS + run_rows.ROWS}
_HEADINGS = ["Command", "Small input", "Seconds, small and large", "Peak MB"]
_PEER_HEADINGS = ["Peer", "Against it"]


def measure_row(row: Row, inputs: Inputs, *, with_peer: bool, by_cpu: bool) -> list[Cost]:
    """Returns the cost of a row's command at one size, and then that of its peer if it has one that is wanted."""
    ours, peer = row.jobs(inputs)
    costs = [measure(job) for job in ([ours, peer] if peer and with_peer else [ours])]
    return [cost._replace(seconds=cost.cpu_seconds) for cost in costs] if by_cpu else costs


def table_line(row: Row, by_size: list[list[Cost]]) -> list[str]:
    """Returns a row's cells, from what `measure_row` gave at each size."""
    seconds = ", ".join(f"{costs[0].seconds:.1f}" for costs in by_size)
    megabytes = ", ".join(f"{costs[0].megabytes:.0f}" for costs in by_size)
    ratios = [f"{costs[0].seconds / costs[1].seconds:.2f}" for costs in by_size if len(costs) > 1]
    peer_cells = [row.peer, ", ".join(ratios)] if ratios else []
    return [f"`{row.name}`", row.size, seconds, megabytes, *peer_cells]


def main() -> None:
    """Measures the rows, and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run of the default model with two teachers")
    parser.add_argument("photos", type=Path, help="a folder with at least 400 JPEG photos, at any depth")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--peers", action="store_true", help="also time what a user would write instead")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it hides what a second core gains")
    args = parser.parse_args()
    photos = sorted(args.photos.resolve().rglob("*.jpg"))
    if not photos:
        parser.error(f"{args.photos} has no .jpg file")

    measure(command("--help"))  # so that no row pays for a cold disk
    lines = []
    for name in args.rows:
        row = ROWS[name]
        by_size = []
        for scale in (1, 10) if row.grows else (1,):
            with tempfile.TemporaryDirectory() as scratch:
                inputs = Inputs(args.run.resolve(), photos, Path(scratch), scale)
                by_size.append(measure_row(row, inputs, with_peer=args.peers, by_cpu=args.cpu_time))
        lines.append(table_line(row, by_size))
        print(*lines[-1], sep=" | ", file=sys.stderr, flush=True)
    headings = _HEADINGS + _PEER_HEADINGS if args.peers else _HEADINGS
    lines = [line + [""] * (len(headings) - len(line)) for line in lines]
    print(tabulate(lines, headings, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
