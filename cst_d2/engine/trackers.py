"""`EventWriter`s for MLflow and Weights & Biases. A resumed run goes on in the tracker's run that it began."""

import logging
import re
import uuid
from importlib.util import find_spec

from detectron2.config import CfgNode

from cst_d2.engine.writers import ScalarWriter
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json

logger = logging.getLogger(__name__)


class MLflowWriter(ScalarWriter):
    """MLflow's own environment variables choose the store and the experiment."""

    def __init__(self, cfg: CfgNode) -> None:
        import mlflow

        super().__init__(cfg)
        self._mlflow = mlflow
        file = self.folder.path / "mlflow.json"
        known, store = load_json(file), mlflow.get_tracking_uri()
        key = uuid.uuid5(uuid.NAMESPACE_URL, store).hex  # the address may hold a password
        try:
            self._id = mlflow.start_run(known.get(key), run_name=self.folder.path.name).info.run_id
            if key not in known:  # MLflow refuses to change a parameter
                write_json(file, known | {key: self._id})
                mlflow.log_params(dict(flatten(cfg)))
        except mlflow.MlflowException as error:
            raise UserError(f"MLflow cannot log this run: {error}") from error

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        # Keys hold class names, and MLflow takes few characters.
        named = {re.sub(r"[^\w/ -]|/(?![\w ])", "_", key): value for key, value in scalars.items()}
        try:
            self._mlflow.log_metrics(named, step, run_id=self._id)
        except self._mlflow.MlflowException as error:  # a server that is away must not end the training
            logger.warning("MLflow did not take the figures of step %d: %s", step, error)

    def close(self) -> None:
        self._mlflow.end_run()


class WandbWriter(ScalarWriter):
    """The environment variables of Weights & Biases choose the project, and whether it is offline."""

    def __init__(self, cfg: CfgNode) -> None:
        import wandb

        super().__init__(cfg)
        file = self.folder.path / "wandb.json"
        name, earlier = self.folder.path.name, load_json(file).get("id")
        try:
            self._run = wandb.init(dir=cfg.OUTPUT_DIR, name=name, id=earlier, resume="allow", config=dict(flatten(cfg)))
        except wandb.Error as error:
            raise UserError(f"Weights & Biases cannot log this run: {error}") from error
        write_json(file, {"id": self._run.id})
        self._run.define_metric("*", step_metric="iteration")  # its own step could not go back to a checkpoint's

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"iteration": step, **scalars})

    def close(self) -> None:
        self._run.finish()


TRACKERS = {"mlflow": MLflowWriter, "wandb": WandbWriter}


def require_trackers(cfg: CfgNode) -> None:
    for name in cfg.TRACKERS:
        if name not in TRACKERS:
            raise UserError(f"TRACKERS may list {' and '.join(TRACKERS)}, not {name!r}.")
        if not find_spec(name):
            raise UserError(f"TRACKERS lists {name}, which is not installed: pip install 'cst_d2[{name}]'.")
