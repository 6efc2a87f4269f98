"""The hook that evaluates the teachers and the control, keeps the best checkpoint, and writes results.json."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor, nn

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.samples import spread
from cst_d2.evaluation.diagnostics import Audit, audit
from cst_d2.evaluation.evaluate import Evaluation, evaluate_each
from cst_d2.evaluation.gain import counterpart
from cst_d2.evaluation.results import as_scalars, default_network, save_results
from cst_d2.runs.changes import scoring_settings
from cst_d2.runs.checkpointer import Best
from cst_d2.runs.folder import SUPERVISED, shown_name
from cst_d2.runs.weight_files import read_file
from cst_d2.structures.dataset import Sample

logger = logging.getLogger(__name__)
_AUDITED_IMAGES = 100  # of the validation set, on which the pseudo-labels are checked
_SMALL_VALIDATION = 24  # images; with fewer, up to this many training images help to set the score thresholds
_STEPS_PER_SEARCH = 4  # one training image or tile is searched for so many steps, which keeps it to a tenth of the time


class EvaluationHook(HookBase):
    """Evaluates every TEST.EVAL_PERIOD steps and after the last. The first test set chooses the best checkpoint.

    The teachers and the control each keep their own best step. results.json describes the last evaluation, or with
    TEST.RESULT best, the best checkpoint. All processes detect, and only the first gets the scores.
    """

    def before_train(self) -> None:
        """In a resumed run, makes up for scores that are missing, or that were made with other settings."""
        trainer = self.trainer
        best = trainer.run_checkpointer.best.get("teachers")
        if comm.all_gather(self._must_score_again(best))[0]:
            logger.info("Scoring the best checkpoint, of step %d, with the present settings.", best.step)
            with trainer.stop.immediate(trainer.step):
                self._score_best_checkpoint()
        self.after_step()  # a checkpoint comes before its evaluation, so a resumed run repeats that

    def after_step(self) -> None:
        """Evaluates the present teachers if that is due."""
        trainer = self.trainer
        if not trainer.evaluation_due:
            return
        with trainer.stop.immediate(trainer.step):
            evaluations = self._evaluate()
            must_score_best = bool(evaluations) and self._record(evaluations)
            if comm.all_gather(must_score_best)[0]:
                self._score_best_checkpoint()

    @property
    def _results_are_of_best(self) -> bool:
        return self.trainer.cfg.TEST.RESULT == "best"

    def _must_score_again(self, best: Best | None) -> bool:
        trainer = self.trainer
        if best is None or not trainer.test_sets:
            return False
        results_are_lost = self._results_are_of_best and not trainer.folder.results.exists()
        return results_are_lost or best.settings != scoring_settings(trainer.cfg)

    def _evaluate(self) -> list[Evaluation]:
        trainer = self.trainer
        return evaluate_each(
            trainer.cfg,
            trainer.model.teachers,
            trainer.test_sets,
            trainer.build_evaluator,
            trainer.control.teachers,
            self._threshold_images(),
        )

    def _threshold_images(self) -> list[Sample]:
        """Returns the training images that help to set the thresholds: some, at the end, if validation has few."""
        trainer = self.trainer
        if not trainer.finished or len(trainer.test_sets[0].samples) >= _SMALL_VALIDATION:
            return []
        images = trainer.whole_images.labeled
        affordable = trainer.max_iter * len(images) // (_STEPS_PER_SEARCH * len(trainer.data.labeled))
        return spread(images, min(affordable, _SMALL_VALIDATION))

    def _record(self, evaluations: list[Evaluation]) -> bool:
        """Logs the present step's scores, and updates the best checkpoint and results.json.

        Returns:
            Whether results.json is still to be written. That is so if only the teachers or only the control have
            improved, since the best checkpoint then holds two steps that were never scored together. It is also so
            if neither has, but the best checkpoint's thresholds are now to be set with training images.
        """
        trainer = self.trainer
        improved = self._save_if_best(evaluations[0], trainer.step, trainer.step)
        trainer.write_scalars(as_scalars(evaluations))
        self._log(evaluations, is_best="teachers" in improved)
        label_audit = self._audit(evaluations[0], trainer.step)
        if label_audit:
            trainer.write_scalars(label_audit.figures())

        all_improved = improved == trainer.run_checkpointer.best.keys()
        if all_improved or not self._results_are_of_best:
            self._save_results(evaluations, label_audit, trainer.step)
            return False
        return bool(improved or self._threshold_images())

    def _log(self, evaluations: list[Evaluation], *, is_best: bool) -> None:
        for position, evaluation in enumerate(evaluations):
            results = evaluation.results
            scores = ", ".join(f"{shown_name(network, results)} {results[network]['AP']:.2f}" for network in results)
            where = f" on {evaluation.dataset.name}" if len(evaluations) > 1 else ""
            remark = " (best so far)" if is_best and position == 0 else ""
            logger.info("Step %d, COCO-style AP%s: %s%s", self.trainer.step, where, scores, remark)

    def _score_best_checkpoint(self) -> None:
        best = read_file(self.trainer.folder.best)
        step = best["step"]
        control_step = best["control"]["step"] if "control" in best else step
        with self._teachers_replaced(best["model"]):
            evaluations = self._evaluate()
            if not evaluations:
                return
            if self._results_are_of_best:
                self._save_results(evaluations, self._audit(evaluations[0], step), step)
            self._save_if_best(evaluations[0], step, control_step)

    @contextmanager
    def _teachers_replaced(self, state: dict[str, Tensor]) -> Iterator[None]:
        """Within this block the teachers, and those of the control, have the weights in `state`."""
        networks = self.trainer.networks
        teachers = nn.ModuleDict({"teachers": networks.teachers, "controls": networks.controls})
        # The frozen part is the same at every step, and a copy of it for each network would take hundreds of MB.
        frozen = {tensor.data_ptr() for teacher in networks.teachers for tensor in teacher.frozen_tensors()}
        trained = {key: tensor for key, tensor in teachers.state_dict().items() if tensor.data_ptr() not in frozen}
        present_state = {key: tensor.clone() for key, tensor in trained.items()}
        try:
            for key, tensor in trained.items():
                tensor.copy_(state[key])
            yield
        finally:
            for key, tensor in trained.items():
                tensor.copy_(present_state[key])

    def _save_if_best(self, evaluation: Evaluation, step: int, control_step: int) -> set[str]:
        """Returns which of `teachers` and `controls` have reached their best AP, and so were saved."""
        cfg = self.trainer.cfg
        results = dict(evaluation.results)
        control = results.pop(SUPERVISED, None)
        network = counterpart(results) if control else default_network(cfg, results)
        scored = {"teachers": Best(results[network]["AP"], step, scoring_settings(cfg))}
        if control:
            scored["controls"] = Best(control["AP"], control_step, scoring_settings(cfg))
        return self.trainer.run_checkpointer.save_if_best(scored)

    def _audit(self, evaluation: Evaluation, step: int) -> Audit | None:
        """Compares the pseudo-labels of some validation images with their true labels, unless none are used yet."""
        trainer = self.trainer
        if step <= burn_in_steps(trainer.cfg):
            return None
        return audit(trainer.cfg, trainer.model, spread(evaluation.dataset.samples, _AUDITED_IMAGES))

    def _save_results(self, evaluations: list[Evaluation], label_audit: Audit | None, step: int) -> None:
        trainer = self.trainer
        save_results(trainer.folder, evaluations, step, default_network(trainer.cfg, evaluations[0].results))
        trainer.after_results(evaluations[0], label_audit)
