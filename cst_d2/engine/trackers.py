"""`EventWriter`s for MLflow and Weights & Biases. A resumed run goes on in the tracker's run that it began."""

import logging
import os
import re
import uuid
from importlib.util import find_spec
from pathlib import Path

from detectron2.config import CfgNode

from cst_d2.engine.writers import ScalarWriter
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json

logger = logging.getLogger(__name__)
_REFUSED_BY_MLFLOW = re.compile(r"[^\w/ -]|/(?![\w ])")  # in the name of a metric, which may hold a class's name


class MLflowWriter(ScalarWriter):
    """Logs the config and the figures to MLflow, whose own environment variables choose the store and the experiment.

    The run's folder remembers the id of its MLflow run in mlflow.json, for each store.
    """

    def __init__(self, cfg: CfgNode) -> None:
        import mlflow

        super().__init__(cfg)
        self._mlflow = mlflow
        if not mlflow.is_tracking_uri_set():
            self._prepare_default_store()
        ids_file = self.folder.path / "mlflow.json"
        ids_by_store = load_json(ids_file)
        store = uuid.uuid5(uuid.NAMESPACE_URL, mlflow.get_tracking_uri()).hex  # the address may hold a password
        try:
            self._run_id = mlflow.start_run(ids_by_store.get(store), run_name=self.folder.path.name).info.run_id
            if store not in ids_by_store:  # MLflow refuses to change a parameter
                write_json(ids_file, ids_by_store | {store: self._run_id})
                mlflow.log_params(dict(flatten(cfg)))
        except mlflow.MlflowException as error:
            raise UserError(f"MLflow cannot log this run: {error}") from error

    def _prepare_default_store(self) -> None:
        """Makes MLflow's default work, which is ./mlruns if that holds runs, and otherwise a database.

        MLflow uses the folder only if it is allowed to, and mlflow-skinny comes without the database's packages.
        """
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        if not (find_spec("sqlalchemy") and find_spec("alembic")):
            self._mlflow.set_tracking_uri(Path("mlruns").resolve().as_uri())

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Logs the figures of one step. A server that is away does not end the training."""
        metrics = {_REFUSED_BY_MLFLOW.sub("_", name): value for name, value in scalars.items()}
        try:
            self._mlflow.log_metrics(metrics, step, run_id=self._run_id)
        except self._mlflow.MlflowException as error:
            logger.warning("MLflow did not take the figures of step %d: %s", step, error)

    def close(self) -> None:
        """Ends the MLflow run."""
        self._mlflow.end_run()


class WandbWriter(ScalarWriter):
    """Logs the config and the figures to Weights & Biases, whose own environment variables choose the project.

    The run's folder remembers the id of its run in wandb.json.
    """

    def __init__(self, cfg: CfgNode) -> None:
        import wandb

        super().__init__(cfg)
        id_file = self.folder.path / "wandb.json"
        try:
            self._run = wandb.init(
                dir=cfg.OUTPUT_DIR,
                name=self.folder.path.name,
                id=load_json(id_file).get("id"),
                resume="allow",
                config=dict(flatten(cfg)),
            )
        except wandb.Error as error:
            raise UserError(f"Weights & Biases cannot log this run: {error}") from error
        write_json(id_file, {"id": self._run.id})
        self._run.define_metric("*", step_metric="iteration")  # its own step could not go back to a checkpoint's

    def write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        """Logs the figures of one step."""
        self._run.log({"iteration": step, **scalars})

    def close(self) -> None:
        """Ends the run in Weights & Biases."""
        self._run.finish()


TRACKERS = {"mlflow": MLflowWriter, "wandb": WandbWriter}


def require_trackers(cfg: CfgNode) -> None:
    """Raises a `UserError` if TRACKERS lists one that is unknown or not installed."""
    for name in cfg.TRACKERS:
        if name not in TRACKERS:
            raise UserError(f"TRACKERS may list {' and '.join(TRACKERS)}, not {name!r}.")
        if not find_spec(name):
            raise UserError(f"TRACKERS lists {name}, which is not installed: pip install 'cst_d2[{name}]'.")
