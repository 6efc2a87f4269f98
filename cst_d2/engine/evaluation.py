"""The hook that evaluates the teachers and the control, keeps the best checkpoint, and writes results.json."""

import copy
import logging

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from cst_d2.data.samples import spread
from cst_d2.evaluation.diagnostics import Audit, audit
from cst_d2.evaluation.evaluate import Evaluation, evaluate_each
from cst_d2.evaluation.gain import counterpart
from cst_d2.evaluation.results import as_scalars, default_network, save_results
from cst_d2.runs.changes import scoring_settings
from cst_d2.runs.checkpointer import Best
from cst_d2.runs.folder import SUPERVISED
from cst_d2.runs.weight_files import read_file

logger = logging.getLogger(__name__)
_AUDITED = 100  # validation images on which the pseudo-labels are checked


class EvaluationHook(HookBase):
    """Every TEST.EVAL_PERIOD steps and after the last. The first of DATASETS.TEST chooses the best checkpoint."""

    def before_train(self) -> None:
        trainer = self.trainer
        self._settings = scoring_settings(trainer.cfg)
        best = trainer.run_checkpointer.best.get("teachers")
        lost = trainer.cfg.TEST.RESULT == "best" and not trainer.folder.results.exists()
        stale = best is not None and trainer.test_sets and (best.settings != self._settings or lost)
        if comm.all_gather(bool(stale))[0]:
            logger.info("Scoring the best checkpoint, of step %d, with the present settings.", best.step)
            with trainer.stop.immediate(trainer.step):
                self._score_best()
        self.after_step()  # a checkpoint comes before its evaluation, so a resumed run repeats that

    def after_step(self) -> None:
        trainer = self.trainer
        if not trainer.evaluation_due:
            return
        with trainer.stop.immediate(trainer.step):
            mixed = self._record(evaluations) if (evaluations := self._evaluate()) else False
            if trainer.model.controls and comm.all_gather(mixed)[0]:
                self._score_best()

    def _record(self, evaluations: list[Evaluation]) -> bool:
        """Returns whether the results are still to be written, since only the teachers or only the control improved."""
        trainer, best_counts = self.trainer, self.trainer.cfg.TEST.RESULT == "best"
        better = self._save_if_best(evaluations, trainer.step, trainer.step)
        trainer.write_scalars(as_scalars(evaluations))
        for each in evaluations:
            shown = ", ".join(f"{network} {figures['AP']:.2f}" for network, figures in each.results.items())
            where = f" on {each.dataset.name}" * (len(evaluations) > 1)
            mark = " (best so far)" * ("teachers" in better and each is evaluations[0])
            logger.info("Step %d, COCO-style AP%s: %s%s", trainer.step, where, shown, mark)
        if checked := self._audit(evaluations[0], trainer.step):
            trainer.write_scalars(checked.figures())
        if better == trainer.run_checkpointer.best.keys() or not best_counts:
            self._save_results(evaluations, checked, trainer.step)
            return False
        return bool(better)

    def _score_best(self) -> None:
        """Score the best checkpoint with the present settings."""
        trainer, model = self.trainer, self.trainer.model
        networks = nn.ModuleDict({"teachers": model.teachers, "controls": model.controls})
        best, present = read_file(trainer.folder.best), copy.deepcopy(networks.state_dict())
        networks.load_state_dict(best["model"])
        model.stem.share()  # loading gave each network a frozen part of its own
        try:
            if evaluations := self._evaluate():
                if trainer.cfg.TEST.RESULT == "best":
                    self._save_results(evaluations, self._audit(evaluations[0], best["step"]), best["step"])
                self._save_if_best(evaluations, best["step"], best.get("control", best)["step"])
        finally:
            networks.load_state_dict(present)
            model.stem.share()

    def _evaluate(self) -> list[Evaluation]:
        trainer = self.trainer
        return evaluate_each(
            trainer.cfg, trainer.model.teachers, trainer.test_sets, trainer.build_evaluator, trainer.model.controls
        )

    def _save_if_best(self, evaluations: list[Evaluation], step: int, control_step: int) -> set[str]:
        results = dict(evaluations[0].results)
        control = results.pop(SUPERVISED, None)
        choosing = counterpart(results) if control else default_network(self.trainer.cfg, results)
        scored = {"teachers": Best(results[choosing]["AP"], step, self._settings)}
        scored |= {"controls": Best(control["AP"], control_step, self._settings)} if control else {}
        return self.trainer.run_checkpointer.save_if_best(scored)

    def _audit(self, evaluation: Evaluation, step: int) -> Audit | None:
        trainer = self.trainer
        samples = spread(evaluation.dataset.samples, _AUDITED)
        return audit(trainer.cfg, trainer.model, samples) if step > trainer.model.burn_in else None

    def _save_results(self, evaluations: list[Evaluation], checked: Audit | None, step: int) -> None:
        network = default_network(self.trainer.cfg, evaluations[0].results)
        save_results(self.trainer.folder, evaluations, step, network)
        self.trainer.save_evidence(evaluations[0], checked)
