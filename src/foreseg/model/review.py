"""The review that ends `add`: the verdict, its table and its page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from foreseg.data.findings import counted
from foreseg.data.mask_files import palette
from foreseg.drawing.pages import render_page
from foreseg.engine.metrics import count_pixels, percent
from foreseg.model.description import ModelDescription, ScoreRecord
from foreseg.model.gate import marked
from foreseg.model.judging import Judge
from foreseg.model.output_folder import named
from foreseg.model.scoring import WHOLE, scores_of, without_freed
from foreseg.model.tally import Tally
from foreseg.model.trials import FEW_IMAGES, Trials
from foreseg.model.verdict import Verdict
from foreseg.runtime import distributed
from foreseg.runtime.console import log, show_table, track
from foreseg.runtime.outputs import Outputs
from foreseg.runtime.paths import public_name

LOSSES = "drop", "remembered drop", "lost pixels to"
HEADER = "class", "IoU before", "IoU after", "precision", "recall", *LOSSES
CLUSTERS_HEADER = "class", "match with its clusters", *LOSSES
CLUSTERS_CAUTION = (
    "The masks are model-labelled, and were trained on. A match with them is not accuracy: to "
    "measure that, give labelled images as --test, or to `foreseg eval`."
)


class Review:
    """Runs the `trials` of a step and judges it.

    `carved` and `negatives` are as in `Tally`.
    """

    def __init__(
        self,
        trials: Trials,
        carved: Mapping[int, int],
        negatives: Sequence[int],
        max_drop: float | None = None,
        min_iou: float | None = None,
    ) -> None:
        self.trials, self.names = trials, trials.after.classes
        rules = len(self.names), len(trials.old), carved, negatives, trials.remembered.distinct
        local, self.tally = Tally(*rules), Tally(*rules)
        confusion, unseen = np.zeros_like(local.confusion), set(trials.unseen)
        for trial in track(trials, "Comparing", len(trials) // distributed.world_size()):
            local.add(trial)
            if trial.sample in unseen:
                confusion += count_pixels(trial.sample.read_mask(), trial.after, len(confusion))
        for tally in distributed.gather(local):
            self.tally.merge(tally)
        self.confusion = np.sum(distributed.gather(confusion), axis=0)
        self.judge = Judge(self.names, self.tally, trials.taught, trials.remembered.drops)
        problems = self.judge.problems(max_drop, min_iou)
        given = {"max_drop": max_drop, "min_iou": min_iou}
        limits = {name: limit for name, limit in given.items() if limit is not None}
        self.verdict = Verdict(
            passed=not problems if limits else None,
            problems=problems,
            cautions=self._cautions(),
            limits=limits,
            images=len(trials),
            classes={self.names[c]: row for c, row in self.judge.classes.items()},
        )

    def described(self) -> ModelDescription:
        """The new model's description, with its scores and any rejection."""
        description = marked(self.trials.after.description, self.verdict)
        return description.scored(scores) if (scores := self._scores()) else description

    def _scores(self) -> ScoreRecord | None:
        """The new model's own, if labelled images that never trained it were compared."""
        trials = self.trials
        if not self.confusion[1:].any() or any(
            s.image_digest in trials.known for s in trials.unseen
        ):
            return None
        split = replace(trials.source, samples=trials.unseen)
        scores = without_freed(scores_of(trials.after, self.confusion, split, WHOLE))
        return ScoreRecord.of(scores, public_name(split.source))

    def report(self, folder: Path) -> Verdict:
        """Print the verdict on the model in `folder`, and write the page."""
        titles = CLUSTERS_HEADER if self.trials.model_labelled else HEADER
        columns = (column for column in zip(titles, *self._rows(), strict=True) if any(column[1:]))
        header, *rows = list(zip(*columns, strict=True)) or [titles]
        subject = self._subject()
        # The page shows the user's images, so it stays out of the folder that gets shipped.
        folder, outputs = named(folder), Outputs()

        def write_page() -> Path:
            page = outputs.free(folder.with_name(f"{folder.name}-review.html"))
            colours = dict(zip(self.names, palette(len(self.names)).tolist(), strict=True))
            values = {"header": header, "rows": rows, "subject": subject, "colours": colours}
            outputs.write(page, render_page("review.html", review=self, name=folder.name, **values))
            return page

        for problem in self.verdict.problems:
            log.warning(problem)
        show_table(header, rows, f"Before and after, on {subject}")
        for caution in self.verdict.cautions:
            log.warning(caution)
        self.verdict.review = distributed.on_rank_zero(write_page)
        log.info(f"Wrote the model {folder} and its review {self.verdict.review}.")
        return self.verdict

    def _subject(self) -> str:
        trials = self.trials
        groups = [
            (trials.unseen, "image", f" of {public_name(trials.source.source)}"),
            (trials.extra, "image", " of the new data's val split"),
            (trials.left_out, "training image", ", left out in turn"),
            (trials.seen, "image" if trials.model_labelled else "training image", ""),
        ]
        named_groups = (counted(len(group), noun) + tail for group, noun, tail in groups if group)
        return " and ".join(named_groups) or "no image"

    def _rows(self) -> list[list[str]]:
        """A row for each class that is new, shown by the images, or harmed elsewhere."""
        rows = []
        for c, row in self.judge.classes.items():
            drops = [row.drop, row.remembered_drop if (row.remembered_drop or 0) >= 1 else None]
            if drops == [None, None] and not row.is_new:
                continue
            figures = [row.iou_before, row.iou, row.precision, row.recall, *drops]
            if self.trials.model_labelled:
                figures = [self.judge.training_iou(c), *drops]
            meant = {self.names[new] for new, old in self.tally.carved.items() if old == c}
            takers = (f"{n} {s:.0f}%{' (intended)' * (n in meant)}" for n, s in row.lost_to.items())
            cells = ("" if figure is None else percent(figure) for figure in figures)
            rows.append([self.names[c], *cells, ", ".join(takers)])
        return rows

    def _cautions(self) -> list[str]:
        """What the table leaves out, and warnings about its limits."""
        tally, classes, cautions = self.tally, self.judge.classes, []

        def listed(ids: Iterable[int]) -> str:
            return ", ".join(self.names[c] for c in ids)

        unscored = [c for c, row in classes.items() if row.iou is None]
        if self.trials.model_labelled:
            cautions.append(CLUSTERS_CAUTION)
        elif names := listed(
            c for c in unscored if classes[c].is_new or tally.trained[..., c].any()
        ):
            cautions.append(
                f"There is no estimate of the IoU of {names}: that needs a labelled image that did "
                "not train the model. --test takes some."
            )
        shares = tally.moves / max(1, tally.moves.sum())
        for c in tally.negatives:
            cautions.append(
                f"False positives of {self.names[c]}: {shares[c].sum():.2%} of the pixels "
                f"before, {shares[:, c].sum():.2%} after."
            )
        if (count := len(self.trials)) < FEW_IMAGES:
            cautions.append(
                f"A review of {counted(count, 'image')} says little. --test takes more."
            )
        if names := listed(c for c in self.judge.unjudged if c not in tally.negatives):
            cautions.append(f"These images say nothing about {names}. --test takes others.")
        return cautions
