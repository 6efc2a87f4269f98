#!/usr/bin/env python
"""The launches and waits of a CST update of one micro-batch, counted on a fake GPU (see fake_cuda/counting.py).

The count runs from the copy of the images to the device to the teachers' EMA. These are counts, not times.
"""

import json

import fake_cuda


def main() -> None:
    fake_cuda.install()
    from fake_cuda.counting import counted
    from step import workload_of, workload_parser

    from cst_d2.doctor.workload import PSEUDO_BOXES, build_trainer

    parser = workload_parser(__doc__)
    parser.set_defaults(size=(800, 1333), batch=4)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    workload = workload_of(args)
    batch, trainer = workload.draw(), build_trainer(workload, pairs=2)
    with counted() as counts:
        trainer.run_step([batch])
    assert trainer.losses.means()["pseudo/per_image"] >= PSEUDO_BOXES - 1 and not trainer.student_optimizer.skipped
    if args.json:
        print(json.dumps(vars(counts)))
        return
    for name, by_caller in vars(counts).items():
        print(
            f"{by_caller.total():6,} {name}", *(f"{n:10,}  {where}" for where, n in by_caller.most_common()), sep="\n"
        )


if __name__ == "__main__":
    main()
