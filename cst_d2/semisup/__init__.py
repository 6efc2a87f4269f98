"""Cycle self-training. Start at cycle.py, which is the paper's Algorithm 1.

The paper's parts are pairs.py, pseudo_labels.py, dcr.py and ema.py. The rest plugs in from outside: recipe.py supplies
batches and pseudo-labels, cached/ does so for the default detector, quota.py balances the classes, and control.py
measures what the unlabelled images add.
"""
