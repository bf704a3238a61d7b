"""What a study's figure shows: its losses, and the contrasts that its claims test, beside the paper's."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from repro.studies.claims import UNITS, Claim, Contrast, Metric, Seeds, contrast, runs_by_seed
from repro.studies.definition import Study
from repro.studies.figures.drawing import COLOURS, MUTED, Band, Effect, Panel, StudyFigure
from repro.studies.stored import Result

Points = Mapping[float, float | None]
_FIRST_FALL = 0.15  # the share of a run whose loss is left out, since it would flatten the rest
MEASURES: dict[Metric, str] = {
    "val_loss": "validation loss",
    "nats": "validation loss",
    "loss": "training loss",
    "accuracy": "accuracy",
}


def study_figure(
    title: str, caption: str, study: Study, arms: Mapping[str, Seeds], end: float
) -> StudyFigure:
    plot, claims = _Plot(study, arms, end), _shown(study)
    if study.metric == "accuracy":
        panels = plot.accuracies()
    else:
        gaps = (plot.gaps(*key, names) for key, names in _by_baseline(study, claims).items())
        panels = [plot.losses(), *(panel for panel in gaps if panel.bands)]
    return StudyFigure(title, caption, panels, [plot.effect(claim) for claim in claims])


def _shown(study: Study) -> list[Claim]:
    """The study's claims, and one without words for each arm that they leave out."""
    tested = {name for claim in study.claims for name in claim.arms}
    return [*study.claims] + [
        Claim(says="", paper="", test="worse", arm=name, against=against, metric=study.metric)
        for name, against in study.pairs.items()
        if name not in tested
    ]


def _by_baseline(study: Study, claims: Sequence[Claim]) -> dict[tuple[Metric, str], list[str]]:
    """For each baseline of a claim, the arms that the claims or the study measure against it."""
    found: dict[tuple[Metric, str], set[str]] = {}
    for claim in (claim for claim in claims if claim.metric != "accuracy"):
        for gap in claim.gaps:
            paired = (name for name, against in study.pairs.items() if against == gap.against)
            found.setdefault((claim.metric, gap.against), set(paired)).add(gap.arm)
    return {key: [name for name in study.arms if name in names] for key, names in found.items()}


def baseline_of(claim: Claim, study: Study) -> str:
    """In words, as a panel's title."""
    if claim.minus:
        return f"Baseline: the gap of {_words(claim.minus, study)}"
    return f"Baseline: {study.arms[claim.against].label}"


def _words(gap: Contrast, study: Study) -> str:
    return f'"{study.arms[gap.arm].label}" to "{study.arms[gap.against].label}"{_when(gap)}'


def _when(gap: Contrast) -> str:
    return f" at {100 * gap.at:g}%" if gap.at else ""


def effect_of(claim: Claim, arms: Mapping[str, Seeds], end: float) -> tuple[list[float], int]:
    """The finite differences that the claim tests, and how many seeds diverged instead."""
    found = (contrast(claim, results, end) for results in runs_by_seed(claim, arms).values())
    values = [value for value in found if value is not None]
    finite = [round(value, 4) for value in values if math.isfinite(value)]
    return finite, len(values) - len(finite)


@dataclass(frozen=True)
class _Plot:
    study: Study
    arms: Mapping[str, Seeds]
    end: float

    def _colour(self, name: str) -> str:
        others = [each for each in self.arms if each != self.study.baseline]
        return COLOURS[others.index(name) % len(COLOURS)] if name in others else MUTED

    def _label(self, name: str) -> str:
        return self.study.arms[name].label

    def _curve(self, result: Result, metric: Metric) -> Points:
        points = (result.training if metric == "loss" else result.validation).points()
        steps, branch = result.config.train.steps, result.lineage.branch_step
        # A branch's first mean may cover fewer batches than its trunk's does.
        first = branch + steps // 100 if branch and metric == "loss" else 1
        return {step: loss for step, loss in points.items() if first <= step <= round(self.end * steps)}

    def _by_arm(self, curve: Callable[[Result], Points], arms: Mapping[str, Seeds]) -> list[Band]:
        return [
            Band(self._label(name), self._colour(name), _spans([curve(each) for each in seeds.values()]))
            for name, seeds in arms.items()
        ]

    def _marks(self, names: Iterable[str], place: Callable[[Result, int], float]) -> dict[float, str]:
        """Where the baseline's decay begins, and where these arms branch or change their precision."""
        marks: dict[float, str] = {}
        for name in names:
            for result in list(self.arms[name].values())[:1]:
                config = result.config
                steps = {config.decay_start: "decay"} if name == self.study.baseline else {}
                steps |= {result.lineage.branch_step: "branch"}
                steps |= {stage.start: "switch" for stage in config.plan.stages}
                last = self.end * config.train.steps
                marks |= {round(place(result, at), 4): word for at, word in steps.items() if 0 < at < last}
        return marks

    def losses(self) -> Panel:
        def curve(result: Result) -> Points:
            first = _FIRST_FALL * self.end * result.config.train.steps
            points = self._curve(result, self.study.metric)
            return {_tokens(result, step): loss for step, loss in points.items() if step >= first}

        title = MEASURES[self.study.metric].capitalize()
        return Panel(title, True, self._by_arm(curve, self.arms), self._marks(self.arms, _tokens))

    def gaps(self, metric: Metric, against: str, names: Sequence[str]) -> Panel:
        """Arms of different lengths have no gap on the way."""

        def curve(result: Result, baseline: Result) -> Points:
            theirs = self._curve(baseline, metric)
            return {
                _share(result, step): other - loss if metric == "nats" else 100 * (1 - loss / other)
                for step, loss in self._curve(result, metric).items()
                if loss and (other := theirs.get(step))
                if result.config.train.steps == baseline.config.train.steps
            }

        bands, drawn = [], [self.study.baseline]
        for name in names:
            ours, theirs = self.arms[name], self.arms[against]
            if points := _spans([curve(ours[seed], theirs[seed]) for seed in ours if seed in theirs]):
                is_published = self.study.pairs.get(name) == against and metric == self.study.metric
                published = self.study.arms[name].paper_curve if is_published else {}
                paper = [(round(100 * at, 4), value) for at, value in published.items()]
                bands.append(Band(self._label(name), self._colour(name), points, paper))
                drawn.append(name)
        title = f"Difference in {MEASURES[metric]}, {UNITS[metric].strip()}\nBaseline: {self._label(against)}"
        return Panel(title, False, bands, self._marks(drawn, _share))

    def accuracies(self) -> list[Panel]:
        def scores(task: str) -> Callable[[Result], Points]:
            return lambda result: {
                _tokens(result, step): tasks[task].score
                for step, tasks in result.accuracy.items()
                if task in tasks
            }

        # Another study may have trained more seeds of an arm, and evaluated none.
        scored = {
            name: {seed: each for seed, each in seeds.items() if each.accuracy or each.status == "diverged"}
            for name, seeds in self.arms.items()
        }
        results = [result for seeds in scored.values() for result in seeds.values()]
        chances = {
            task: each.chance
            for r in results
            for tasks in r.accuracy.values()
            for task, each in tasks.items()
        }
        return [
            Panel(f"{task} (chance {chance:.0f})", True, self._by_arm(scores(task), scored), {})
            for task, chance in chances.items()
        ]

    def effect(self, claim: Claim) -> Effect:
        arm = self._label(claim.arm) + _when(claim)
        tested = f"The gap of {_words(claim, self.study)}" if claim.minus else arm
        measure = claim.task or MEASURES[claim.metric]
        return Effect(
            claim.says or self._label(claim.arm),
            baseline_of(claim, self.study),
            claim.unit.strip(),
            f"{tested}; {measure}" if claim.says else measure.capitalize(),
            self._colour(claim.arm),
            *effect_of(claim, self.arms, self.end),
            self._published(claim),
            claim.leeway,
        )

    def _published(self, claim: Claim) -> float | None:
        """The claim's own `effect`, or else what follows from the `paper` values of its arms."""
        if claim.effect is not None or claim.minus or claim.at or claim.unit != "%":
            return claim.effect
        pairs, arms = self.study.pairs, self.study.arms
        ours, theirs = arms[claim.arm].paper, arms[claim.against].paper
        if pairs.get(claim.arm) == claim.against:
            return ours
        if ours is None or theirs is None or pairs.get(claim.arm) != pairs.get(claim.against):
            return None
        return round(ours - theirs, 4)


def _tokens(result: Result, step: float) -> float:
    return result.lineage.tokens_at(step)


def _share(result: Result, step: float) -> float:
    return 100 * step / result.config.train.steps


def _spans(seeds: Sequence[Points]) -> list[tuple[float, ...]]:
    """They end where the first seed does, so that the survivors of a divergence do not stand for all."""
    points = []
    for x in sorted(seeds[0] if seeds else ()):
        values = [value for seed in seeds if (value := seed.get(x)) is not None]
        if len(values) == len(seeds):
            points.append(tuple(round(each, 4) for each in (x, fmean(values), min(values), max(values))))
    return points
