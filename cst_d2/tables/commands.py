"""The commands that make the runs of the paper's tables, one after another or as a Slurm job array."""

import shlex
import sys
from collections.abc import Iterator, Sequence

from cst_d2.tables.paper import TABLES
from cst_d2.utils.resources import CONFIGS

_FOLDS = 5  # behind each figure that the paper gives with a spread
_CORES_PER_GPU = 6
_JOB_ARRAY = """\
#!/bin/bash
# sbatch [OPTIONS] THIS_FILE [KEY VALUE]...   Options replace those below, and settings go to every run.
#SBATCH --job-name=cst_d2 --array=0-{last}
#SBATCH --nodes=1 --ntasks=1 --gpus-per-node={gpus} --cpus-per-task={cores} --time=24:00:00
#SBATCH --requeue --signal=TERM@180 --open-mode=append
case $SLURM_ARRAY_TASK_ID in
{cases}
  *) echo "Submit this with sbatch. It has the tasks 0 to {last}." >&2; exit 2 ;;
esac

trap 'ended=1' TERM  # this shell gets it only when Slurm cancels or pre-empts the job
ended=
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "${{run[@]}}" "$@"  # some versions of srun do not inherit the option
status=$?
# 143: the run saved its step at the signal before the time limit. The count ends a loop of jobs too short for a step.
if [ $status = 143 ] && [ -z "$ended" ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt 100 ]; then
  scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"
fi
exit $status"""


def count_runs(numbers: Sequence[int], seeds: int | None) -> dict[str, int]:
    """Returns the number of runs that some tables need of each config.

    Args:
        numbers: The tables' numbers in the paper.
        seeds: The runs of each config, or None for as many as the paper has.
    """
    runs_by_config = {}
    for number in numbers:
        for cell in TABLES[number].cells:
            has_spread = len(cell.printed) > 1
            runs_by_config[cell.config] = seeds or (_FOLDS if has_spread else 1)
    return runs_by_config


def launch_commands(numbers: Sequence[int], seeds: int | None, gpus: int) -> Iterator[str]:
    """Yields a shell command on `gpus` GPUs for each run of `count_runs`.

    A command starts its run, resumes it, or finds it finished.
    """
    for config, runs in count_runs(numbers, seeds).items():
        for seed in range(runs):
            program = [sys.executable, "-m", "cst_d2.commands.train_net"]
            options = ["--num-gpus", str(gpus), "--resume", "--config-file", str(CONFIGS / f"{config}.yaml")]
            seed_settings = ["SEED", str(seed), "DATALOADER.RANDOM_DATA_SEED", str(seed)]
            yield shlex.join([*program, *options, *seed_settings, "OUTPUT_DIR", f"output/{config}/seed{seed}"])


def job_array(commands: Sequence[str], gpus: int) -> str:
    """Returns a script for sbatch, with one task on one node of `gpus` GPUs for each of the shell `commands`."""
    cases = "\n".join(f"  {task}) run=({command}) ;;" for task, command in enumerate(commands))
    return _JOB_ARRAY.format(last=len(commands) - 1, gpus=gpus, cores=_CORES_PER_GPU * gpus, cases=cases)
