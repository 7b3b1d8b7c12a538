"""Everything that `templates/report.html` shows."""

from foreseg.configuration import look_up
from foreseg.data.mask_files import palette
from foreseg.drawing.pages import render_page
from foreseg.engine.metrics import percent
from foreseg.model.folder import Model
from foreseg.studies.reports import charts, paper
from foreseg.studies.reports.analysis import ModelAnalysis
from foreseg.studies.reports.confusion import NormalisedConfusion
from foreseg.studies.reports.runs import runs_by, setup_title
from foreseg.studies.reports.sources import ReportSource, is_model
from foreseg.studies.reports.tables import score_tables

_COLUMN_NOTES = {
    "harmonic": "Harmonic is the harmonic mean of old and new.",
    "mean_over_steps": "Over steps is the mean of all after each step.",
    "forgetting": "Forgetting is the mean fall of an earlier class from its best IoU to its last.",
}


class ReportPage:
    """The tables and mIoU charts cover every run. The other sections cover only the `focus`: one
    run of each method, in one setup and order, so the page does not grow with the study.
    """

    def __init__(
        self, source: ReportSource, setup: str | None, images: int, device: str | None
    ) -> None:
        self.source, self.left_out = source, list(source.left_out)
        self.lineage = source.model.description.lineage if source.model else []
        methods, has_scores = runs_by("method", source.runs), source.protocol["test_images"] > 0
        self.settings = [(run.label, run.shown_settings) for run, *_ in methods.values()]
        series = {method: number for number, method in enumerate(methods)}
        self.paper_mismatch = "" if source.model else paper.protocol_mismatch(source.protocol)
        self.tables = score_tables(source.runs) if has_scores else []

        # The orders of a setup group the classes differently, so charts show only the first.
        setups = {
            name: next(iter(runs_by("order", runs).values()))
            for name, runs in runs_by("setup", source.runs).items()
        }
        chosen = look_up("setup", next(iter(setups)) if setup is None else setup, setups)
        self.focus = [
            min(seeds, key=lambda run: run.result["seed"])
            for seeds in runs_by("method", chosen).values()
        ]
        self.over_steps, self.convergence = {}, {}
        for name, runs in setups.items():
            title = setup_title(name, runs[0].result["order"])
            if drawn := charts.over_steps(runs, series):
                self.over_steps[title] = drawn
            if drawn := charts.convergence(runs, series):
                self.convergence[title] = drawn
        self.losses = charts.losses(self.focus)
        self.series_count = max([len(methods), *(1 + max(each.legend) for each in self.losses)])
        self.matrices = {
            run.label: NormalisedConfusion(run.classes, run.result["confusion"], run.old_classes)
            for run in self.focus
            if has_scores
        }
        self.colours = palette(len(self.focus[0].classes)).tolist()
        self.analysis = self._analyse(images, device)
        self._note_missing_curves()

    def render(self, template: str = "report.html", **values: object) -> bytes:
        helpers = {"percent": percent, "line_style": charts.line_style}
        return render_page(template, page=self, **helpers, **values)

    @property
    def caption(self) -> str:
        protocol = self.source.protocol
        how = ", ".join(filter(None, [protocol["split"], protocol["view"], protocol["mode"]]))
        text = (
            f"Mean IoU after the last step on {protocol['test_images']:,} images ({how}). "
            f"Old and all include the background, if the data has any. {self.column_notes}"
        ).strip()
        if any(row.average.count > 1 for table in self.tables for row in table.rows):
            text += " ± is the standard deviation."
        if any(table.paper_header for table in self.tables):
            text += " The paper is Lin, Wang and Zhang (ICCV 2023); its figures are quoted."
        return text

    @property
    def column_notes(self) -> str:
        return " ".join(text for k, text in _COLUMN_NOTES.items() if k in self.tables[0].columns)

    @property
    def focus_note(self) -> str:
        """Says which runs are in `focus`, unless all are."""
        if len(self.source.runs) == len(self.focus):
            return ""
        first, seeds = self.focus[0].result, {run.result["seed"] for run in self.focus}
        seed = f"seed {first['seed']}" if len(seeds) == 1 else "each method's first seed"
        return f"{setup_title(first['setup'], first['order'])}, {seed}."

    def _analyse(self, images: int, device: str | None) -> ModelAnalysis | None:
        if not images:
            self.left_out.append("Predictions, feature fitness and segments, by --images 0.")
        if not (images and self.source.test_samples):
            return None
        runs = [run for run in self.focus if is_model(run.model_folders[-1])]
        if gone := ", ".join(run.label for run in self.focus if run not in runs):
            self.left_out.append(f"Predictions and feature fitness of {gone}: no model is here.")
        if not runs or not (samples := self.source.test_samples(runs[0].classes)):
            return None
        analysis = ModelAnalysis(
            runs, samples, images, lambda folder: self.source.model or Model(folder, device)
        )
        self.left_out += analysis.left_out
        return analysis

    def _note_missing_curves(self) -> None:
        if labels := ", ".join(run.label for run in self.focus if not run.curves):
            whose = f" of {labels}" if self.losses else ""
            self.left_out.append(f"Losses{whose}: there are no training curves.")
        if self.source.model:
            return
        if not self.over_steps:
            self.left_out.append("IoU over the steps: no run was evaluated after several steps.")
        if not self.convergence:
            self.left_out.append("Convergence: it needs a benchmark with --scored epoch.")
