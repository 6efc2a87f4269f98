"""The command line of train_net.py, which is Detectron2's."""

import argparse
from collections.abc import Sequence
from functools import partial

from cst_d2.config.files import load_config
from cst_d2.engine.jobs import evaluate_weights, train
from cst_d2.engine.launch import launch
from cst_d2.utils.errors import exit_on_user_error


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a detector by cycle self-training, or score a checkpoint.")
    parser.add_argument("--config-file", required=True, metavar="FILE")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in OUTPUT_DIR, if any")
    parser.add_argument("--eval-only", action="store_true", help="score MODEL.WEIGHTS on DATASETS.TEST")
    parser.add_argument("--num-gpus", type=int, default=1, help="per machine; without a GPU, as many CPU processes")
    parser.add_argument("--num-machines", type=int, default=1)
    parser.add_argument("--machine-rank", type=int, default=0)
    parser.add_argument("--dist-url", default="auto", help="tcp://ADDRESS:PORT of the machine of rank 0")
    parser.add_argument("opts", nargs=argparse.REMAINDER, metavar="KEY VALUE", help="settings that replace the file's")
    args = parser.parse_args(argv)

    with exit_on_user_error():
        cfg = load_config(args.config_file, args.opts)
        job = partial(evaluate_weights, cfg) if args.eval_only else partial(train, cfg, resume=args.resume)
        launch(job, cfg.MODEL.DEVICE, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


if __name__ == "__main__":
    main()
