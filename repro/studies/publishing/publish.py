"""Generates the table of claims and its figures, inside the folder of results that they come from."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repro.config.compose import choices
from repro.errors import UserError
from repro.files import write_atomically
from repro.studies import definition
from repro.studies.definition import Registration, Study, study_names
from repro.studies.design import Design, compose_designs, registered_designs
from repro.studies.figures.drawing import StudyFigure, draw
from repro.studies.publishing import pages
from repro.studies.publishing.findings import Findings
from repro.studies.publishing.pages import CLAIMS_PAGE, FIGURES, FIRST_SCALE, StudyEntry
from repro.studies.report import StudyReport
from repro.studies.stored import Results


@dataclass(frozen=True)
class Publication:
    folder: Path
    rows: list[pages.ClaimRow]
    page: str
    figures: dict[str, StudyFigure]
    unused: list[Path]
    """Results that belong to no study."""

    def stale(self) -> list[str]:
        page = [CLAIMS_PAGE] if self._read(CLAIMS_PAGE) != self.page else []
        return [str(self.folder / name) for name in (*page, *self._stale_figures(), *self._left_over())]

    def _read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""

    def _stale_figures(self) -> list[str]:
        return [name for name, figure in self.figures.items() if figure.digest not in self._read(name)]

    def write(self) -> None:
        """A figure is drawn only if its content has changed. Delete it to have it drawn in a new style."""
        drawn = {name: draw(self.figures[name]) for name in self._stale_figures()}
        for name, content in (*drawn.items(), (CLAIMS_PAGE, self.page)):
            write_atomically(self.folder / name, content)
        for name in self._left_over():
            (self.folder / name).unlink()

    def _left_over(self) -> list[str]:
        """Figures that were generated here, from results that have gone."""
        paths = {f"{FIGURES}/{path.name}": path for path in sorted((self.folder / FIGURES).glob("*.svg"))}
        ours = (
            name for name, path in paths.items() if re.search(rb"<dc:identifier>\w{16}<", path.read_bytes())
        )
        return [name for name in ours if name not in self.figures]


def publication(folder: Path, config_dirs: Sequence[Path] = ()) -> Publication:
    if not folder.exists():
        raise UserError(f"there is no folder {folder.resolve()}. Name your results with results=DIR.")
    studies = [definition.load_study(name, config_dirs) for name in study_names(config_dirs)]
    registrations = [
        definition.load_registration(name, config_dirs) for name in choices("registration", config_dirs)
    ]
    entries, unused = _entries(studies, registrations, Results(folder), config_dirs)
    rows = pages.judged_rows(studies, entries)
    figures = pages.effect_figures(rows)
    findings = Findings.of(folder, studies, [entry.report for entry in entries])
    page = pages.claims_page(rows, entries, registrations, figures, findings.rows() if findings else ())
    figures |= {f"{FIGURES}/findings.svg": findings.figure()} if findings else {}
    figures |= {each.figure_file: each.figure for each in entries if each.figure}
    return Publication(folder, rows, page, figures, unused)


def _entries(
    studies: Sequence[Study],
    registrations: Sequence[Registration],
    stored: Results,
    config_dirs: Sequence[Path],
) -> tuple[list[StudyEntry], list[Path]]:
    entries: list[StudyEntry] = []
    unused = stored.all()

    def designs() -> Iterator[Design]:
        """Composing takes seconds, so it is kept to the experiments that still have results to place."""
        for scale in sorted(choices("scale", config_dirs), key=lambda name: name != FIRST_SCALE):
            experiments = {each.config.name for each in unused}
            wanted = [study for study in studies if study.experiment in experiments and study.runs_at(scale)]
            yield from compose_designs(
                wanted, definition.load_scale(scale, config_dirs), config_dirs=config_dirs
            )
            for each in (each for each in registrations if each.scale == scale):
                if any(result.config.seed >= each.first_seed for result in stored.all()):
                    yield from registered_designs(each, config_dirs=config_dirs)

    for design in designs():
        scale, settings = design.scale.name, stored.settings(design.arms.values())
        for number, setting in enumerate(settings, start=1):
            report = StudyReport.of(design, stored, setting)
            label = f"{scale}, {setting if len(settings) > 1 else setting.partition(',')[0]}"
            file = f"{FIGURES}/{design.figure_name}{f'_{number}' * (number > 1)}.svg"
            if any(found.seeds for _, found in report.findings):
                entries.append(StudyEntry(report, label, file, report.figure()))
            shown = {result.key for result in report.results}
            unused = [each for each in unused if each.key not in shown]
    return entries, [stored.path_of(each.lineage, each.setting) for each in unused]
