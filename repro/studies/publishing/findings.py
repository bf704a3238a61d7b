"""The few comparisons that a folder's findings.yaml picks from its registered runs: a figure and a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import Field

from repro.errors import UserError, suggest
from repro.models.counts import parameters
from repro.parsing import Frozen, parse
from repro.studies.claims import Claim, Seeds
from repro.studies.definition import Study
from repro.studies.figures.content import effect_of
from repro.studies.figures.drawing import Effect, StudyFigure
from repro.studies.report import StudyReport, listed, measured, span
from repro.studies.verdicts import judge
from repro.yaml_file import read_yaml

_FILE = "findings.yaml"


class _Comparison(Frozen):
    label: str
    arm: str
    """As STUDY.ARM, like `against`."""
    against: str
    paper: float | None = None

    @property
    def claim(self) -> Claim:
        return Claim(says=self.label, paper="", test="worse", arm=self.arm, against=self.against)


class _File(Frozen):
    baselines: dict[str, tuple[_Comparison, ...]] = Field(min_length=1)
    """By the words for their baseline."""


@dataclass(frozen=True)
class Findings:
    comparisons: list[tuple[str, _Comparison]]
    reports: dict[str, StudyReport]
    """By STUDY.ARM."""

    @classmethod
    def of(cls, folder: Path, studies: Sequence[Study], reports: Sequence[StudyReport]) -> "Findings | None":
        """Those whose studies are complete, or None if there are none."""
        path = folder / _FILE
        if not path.exists():
            return None
        baselines = parse(_File, read_yaml(path), str(path)).baselines
        comparisons = [(baseline, each) for baseline, group in baselines.items() for each in group]
        known = [f"{study.name}.{arm}" for study in studies for arm in study.arms]
        for name in (name for _, each in comparisons for name in each.claim.arms if name not in known):
            raise UserError(f"{path}: there is no arm '{name}'. {suggest(name, known)}")
        fresh = (report for report in reports if report.design.registration)
        found = {f"{report.design.study.name}.{arm}": report for report in fresh for arm in report.arms}
        ready = [(baseline, each) for baseline, each in comparisons if found.keys() >= {*each.claim.arms}]
        used = {name: found[name] for _, each in ready for name in each.claim.arms}
        return cls(ready, used) if ready else None

    def _arms(self, *, in_bf16: bool = False) -> dict[str, Seeds]:
        return {
            name: (report.validated_in_bf16() if in_bf16 else report).arms[name.rpartition(".")[2]]
            for name, report in self.reports.items()
        }

    def _is_registered(self, comparison: _Comparison) -> bool:
        study = self.reports[comparison.arm].design.study
        final = (claim for claim in study.claims if claim.validates and not (claim.minus or claim.at))
        return any([f"{study.name}.{arm}" for arm in claim.arms] == comparison.claim.arms for claim in final)

    def figure(self) -> StudyFigure:
        arms, effects = self._arms(), []
        for baseline, each in self.comparisons:
            values, diverged = effect_of(each.claim, arms, 1.0)
            status = "" if self._is_registered(each) else "not registered"
            ours = Effect(each.label, f"Baseline: {baseline}", "%", values=values, diverged=diverged)
            effects.append(replace(ours, paper=each.paper, tolerance=each.claim.leeway, verdict=status))
        runs = [run for seeds in arms.values() for run in seeds.values()]
        sizes = span([parameters(run.config.model) for run in runs])
        tokens = span([run.tokens for run in runs])
        title = f"Our results in models of {sizes} parameters (the paper's have 1.2B to 12B)"
        backends = listed(run.config.backend for run in runs)
        caption = f"Final validation loss after {tokens} tokens. Backend: {backends}."
        return StudyFigure(title, caption, [], effects)

    def rows(self) -> list[tuple[str, ...]]:
        """For the table of claims."""
        both, rows = (self._arms(), self._arms(in_bf16=True)), []
        for baseline, each in self.comparisons:
            found = [judge(each.claim, arms, planned_seeds=0) for arms in both]
            values = (measured(each.claim, finding)[0] for finding in found)
            registered = "yes" if self._is_registered(each) else "no"
            rows.append((each.label, baseline, *values, str(found[0].seeds), registered))
        return rows
