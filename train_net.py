#!/usr/bin/env python
"""Trains a detector by cycle self-training, or scores a checkpoint. Copy and edit it: see docs/extending.md."""

from argparse import Namespace

from detectron2.config import CfgNode, get_cfg

from cst_d2 import CycleTrainer, add_cst_config
from cst_d2.config.files import merge_config
from cst_d2.engine.jobs import evaluate_weights
from cst_d2.engine.launch import argument_parser, launch_main


def setup(args: Namespace) -> CfgNode:
    """Returns the config. Add your own keys and register your data sets before `merge_config`."""
    cfg = get_cfg()
    add_cst_config(cfg)
    merge_config(cfg, args.config_file, args.opts)
    cfg.freeze()
    return cfg


def main(args: Namespace) -> None:
    """Runs once in every process. Register your own hooks with the trainer before `train`."""
    cfg = setup(args)
    if args.eval_only:
        evaluate_weights(cfg, CycleTrainer.build_evaluator)
        return
    trainer = CycleTrainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


if __name__ == "__main__":
    launch_main(main, argument_parser().parse_args())
