#!/usr/bin/env python
"""Detectron2's usual entry point. docs/paper.md has the commands for the paper's tables."""

from cst_d2.commands.train_net import main

if __name__ == "__main__":
    main()
