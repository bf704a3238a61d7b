"""A study's results under one backend and layout: its verdicts as table cells, and its figure."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from repro import console
from repro.analysis.render.tables import MISSING
from repro.evaluation.tasks.suite import load_suite
from repro.models.counts import parameters
from repro.studies.claims import Claim, Reference, Seeds
from repro.studies.definition import FRESH_SEEDS
from repro.studies.design import Design
from repro.studies.figures.content import study_figure
from repro.studies.figures.drawing import StudyFigure
from repro.studies.registration import check_terms
from repro.studies.stored import Result, Results
from repro.studies.verdicts import Judgement, judge
from repro.tables import Table, printable

_IN_BF16 = "validated in BF16:"


@dataclass(frozen=True)
class StudyReport:
    design: Design
    setting: str
    arms: dict[str, Seeds]
    asked_for: int | None = None
    """The seeds of the command line. If one of them failed, the others give no verdict."""
    techniques: dict[Reference, "StudyReport"] = field(default_factory=dict)

    @classmethod
    def of(cls, design: Design, stored: Results, setting: str, asked_for: int | None = None) -> "StudyReport":
        check_terms(design, stored)
        every = {result.config.seed for result in stored.all()}
        seeds = design.seeds or sorted(seed for seed in every if seed < FRESH_SEEDS)
        arms: dict[str, Seeds] = {
            name: {seed: design.view(found) for seed in seeds if (found := stored.get(arm, seed, setting))}
            for name, arm in design.arms.items()
        }
        techniques = {
            name: cls.of(each, stored, setting if each.setting == design.setting else each.setting)
            for name, each in design.techniques.items()
        }
        return cls(design, setting, arms, asked_for, techniques)

    def validated_in_bf16(self) -> "StudyReport":
        arms: dict[str, Seeds] = {
            name: {seed: result.validated_in_bf16() for seed, result in seeds.items()}
            for name, seeds in self.arms.items()
        }
        techniques = {name: each.validated_in_bf16() for name, each in self.techniques.items()}
        return replace(self, arms=arms, techniques=techniques)

    @cached_property
    def fresh_runs_left(self) -> int:
        """A registered study shows nothing until this is 0, so that no early look can steer it."""
        results = (seeds.get(seed) for seeds in self.arms.values() for seed in self.design.seeds or ())
        return sum(not (result and self.design.is_served_by(result)) for result in results)

    @cached_property
    def findings(self) -> list[tuple[Claim, Judgement]]:
        """Each claim by itself, with no correction for their number."""
        other = self.validated_in_bf16()
        return [
            (claim, replace(self._judge(claim), in_bf16=other._judge(claim) if claim.validates else None))
            for claim in self.design.study.claims
        ]

    def _judge(self, claim: Claim) -> Judgement:
        study, scale = self.design.study, self.design.scale
        if missing := self.fresh_runs_left:
            return Judgement("not run", f"{console.plural(missing, 'registered run')} to go")
        if not claim.minus and self.design.is_one_run(claim.arm, claim.against):
            return Judgement("unresolved", "its two arms are the same run")
        seeds = self.design.seeds or range(max(study.seeds_at(scale), self.asked_for or 0))
        planned = {"planned_seeds": len(seeds), "first_seed": seeds.start}
        technique = self.techniques[claim.technique].findings[0][1] if claim.technique else None
        found = judge(
            claim, self.arms, **planned, end=self.design.end, scored_at=study.evaluate_at, technique=technique
        )
        if found.verdict == "not run" and claim.task and claim.task not in load_suite(scale.suite).tasks:
            return Judgement("untestable at this scale", f"its suite lacks {claim.task}")
        return found

    def objections(self) -> Iterator[str]:
        """What fails the gate: a claim that is contradicted, or that no evidence could have contradicted."""
        name = self.design.study.name
        testable = [each for each in self.findings if each[1].verdict != "untestable at this scale"]
        if not testable:
            yield f"{name} has no claim that this scale can test"
        for claim, found in testable:
            is_open = found.verdict in ("not run", "unresolved") and not found.tested
            if is_open or found.verdict == "contradicted at this scale":
                yield printable(f"{claim.says} ({name}): {verdict(found)}")

    @property
    def results(self) -> list[Result]:
        return [result for seeds in self.arms.values() for result in seeds.values()]

    @property
    def size(self) -> str:
        return size_of([self.design])

    def figure(self) -> StudyFigure | None:
        """None while there is nothing to compare."""
        study = self.design.study
        hardware = listed(result.hardware for result in self.results)
        caption = f"Scale {self.design.scale.name}: {self.size}; {self.setting}; {hardware}"
        title = f"{study.heading} ({self.size.partition(',')[0]} here)"
        figure = study_figure(title, caption, study, self.arms, self.design.end)
        pairs = [*study.pairs.items(), *((claim.arm, claim.against) for claim in study.claims)]
        paired = any(self.arms[name].keys() & self.arms[other].keys() for name, other in pairs)
        return figure if paired and figure.panels and not self.fresh_runs_left else None

    def table(self) -> Table:
        lines = (
            (claim.says, claim.paper, *measured(claim, each), str(each.seeds), verdict(each), *compared(each))
            for claim, each in self.findings
        )
        header = ("Claim", "Paper", "Ours (95% interval)", "Smallest detectable", "Seeds", "Verdict")
        return Table.of((*header, "Direction", "Size"), lines, "lllrrlll")


def size_of(designs: Sequence[Design]) -> str:
    """Over all their arms, such as `234k parameters, 2.05M to 3.07M tokens`."""
    arms = [(arm, design.end) for design in designs for arm in design.arms.values()]
    sizes = [parameters(arm.config.model) for arm, _ in arms]
    tokens = [arm.tokens_at(end * arm.config.train.steps) for arm, end in arms]
    return f"{span(sizes)} parameters, {span(tokens)} tokens"


def span(counts: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(console.count, (min(counts), max(counts)))))


def listed(texts: Iterable[str]) -> str:
    return "; ".join(sorted(set(texts)))


def measured(claim: Claim, finding: Judgement) -> tuple[str, str]:
    """Our value with its interval, and the smallest effect that the test could detect."""
    digits, unit = 4 if claim.metric == "nats" else 2, claim.unit
    ours = MISSING if finding.estimate is None else f"{finding.estimate:+.{digits}f}{unit}"
    if interval := finding.interval:
        ours += f" ({interval.low:+.{digits}f} to {interval.high:+.{digits}f})"
    if finding.dissent:
        ours += f"; {_IN_BF16} {measured(claim, finding.dissent)[0]}"
    return ours, MISSING if finding.detectable is None else f"{finding.detectable:.{digits}f}{unit}"


def compared(finding: Judgement) -> tuple[str, str]:
    """Our direction and size, against the published ones."""
    return finding.direction or MISSING, finding.size or MISSING


def verdict(finding: Judgement) -> str:
    note = f" ({finding.note})" if finding.note else ""
    other = finding.dissent and f"; {_IN_BF16} {finding.dissent.verdict.removesuffix(' at this scale')}"
    return finding.verdict + note + (other or "")
