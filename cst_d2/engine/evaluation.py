"""The hook that evaluates the teachers, keeps the best checkpoint, and writes results.json."""

import copy
import logging

from detectron2.engine import HookBase
from detectron2.utils import comm

from cst_d2.checkpoint.changes import scoring_settings
from cst_d2.checkpoint.weight_files import read_file
from cst_d2.evaluation.diagnostics import Audit, audit, spread
from cst_d2.evaluation.evaluate import Evaluation, evaluate_each
from cst_d2.evaluation.results import as_scalars, default_network, save_results

logger = logging.getLogger(__name__)
_AUDITED = 100  # validation images on which the pseudo-labels are checked


class EvaluationHook(HookBase):
    """Every TEST.EVAL_PERIOD steps and after the last. The first of DATASETS.TEST chooses the best checkpoint."""

    def before_train(self) -> None:
        trainer = self.trainer
        self._settings = scoring_settings(trainer.cfg)
        best = trainer.run_checkpointer.best
        lost = trainer.cfg.TEST.RESULT == "best" and not trainer.folder.results.exists()
        stale = best is not None and trainer.test_sets and (best.settings != self._settings or lost)
        if comm.all_gather(bool(stale))[0]:
            with trainer.stop.immediate(trainer.step):
                self._score_best_again()
        self.after_step()  # a checkpoint comes before its evaluation, so a resumed run repeats that

    def after_step(self) -> None:
        trainer = self.trainer
        if not trainer.evaluation_due:
            return
        with trainer.stop.immediate(trainer.step):
            if not (evaluations := self._evaluate()):
                return
            best = self._save_if_best(evaluations, trainer.step)
            trainer.write_scalars(as_scalars(evaluations))
            for each in evaluations:
                shown = ", ".join(f"{network} {figures['AP']:.2f}" for network, figures in each.results.items())
                where = f" on {each.dataset.name}" * (len(evaluations) > 1)
                mark = " (best so far)" * (best and each is evaluations[0])
                logger.info("Step %d, COCO-style AP%s: %s%s", trainer.step, where, shown, mark)
            if checked := self._audit(evaluations[0], trainer.step):
                trainer.write_scalars(checked.figures())
            if best or trainer.cfg.TEST.RESULT == "last":
                self._save_results(evaluations, checked, trainer.step)

    def _score_best_again(self) -> None:
        """Its stored score is from other settings, and cannot be compared with those to come."""
        trainer, teachers = self.trainer, self.trainer.model.teachers
        best, present = read_file(trainer.folder.best), copy.deepcopy(teachers.state_dict())
        logger.info("Scoring the best checkpoint, of step %d, with the present settings.", best["step"])
        teachers.load_state_dict({key.removeprefix("teachers."): value for key, value in best["model"].items()})
        try:
            if evaluations := self._evaluate():
                if trainer.cfg.TEST.RESULT == "best":
                    self._save_results(evaluations, self._audit(evaluations[0], best["step"]), best["step"])
                self._save_if_best(evaluations, best["step"])
        finally:
            teachers.load_state_dict(present)
            trainer.model.stem.share()  # loading gave each teacher a frozen part of its own

    def _evaluate(self) -> list[Evaluation]:
        trainer = self.trainer
        return evaluate_each(trainer.cfg, trainer.model.teachers, trainer.test_sets, trainer.build_evaluator)

    def _save_if_best(self, evaluations: list[Evaluation], step: int) -> bool:
        results = evaluations[0].results
        ap = results[default_network(self.trainer.cfg, results)]["AP"]
        return self.trainer.run_checkpointer.save_if_best(step, ap, self._settings)

    def _audit(self, evaluation: Evaluation, step: int) -> Audit | None:
        trainer = self.trainer
        samples = spread(evaluation.dataset.samples, _AUDITED)
        return audit(trainer.cfg, trainer.model, samples) if step > trainer.model.burn_in else None

    def _save_results(self, evaluations: list[Evaluation], checked: Audit | None, step: int) -> None:
        network = default_network(self.trainer.cfg, evaluations[0].results)
        save_results(self.trainer.folder, evaluations, step, network)
        self.trainer.save_evidence(evaluations[0], checked)
