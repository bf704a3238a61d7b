"""A claim as data, and the difference between its arms for each seed.

A difference is (baseline - arm) / baseline for a loss, and arm - baseline in points for accuracy. Either way,
negative is worse, as in the paper.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from repro import console
from repro.parsing import Frozen
from repro.quantities import Count, Share, resolve
from repro.studies.stored import Accuracy, Result

Claimant = Literal["paper", "other", "ours"]
"""Who made a claim: the paper, other published work, or we."""
Metric = Literal["val_loss", "nats", "loss", "accuracy"]
"""Validation loss in percent or in nats, training loss in percent, or accuracy in points."""
Point = Annotated[Share, Field(gt=0, le=1)]
"""A share of a run's steps."""
Seeds = Mapping[int, Result]

AT_CHANCE = "the baseline is at chance"
LOSS_WINDOW = 0.03
"""Training loss is a mean over this share of the schedule."""
UNITS: dict[Metric, str] = {"val_loss": "%", "loss": "%", "nats": " nats", "accuracy": " points"}
NOISE = {"%": 0.3, " nats": 0.01, " points": 0.0}
"""By unit, the uncertainty of a published value, and so the smallest effect that matters.

Figures 8 and 11 of the paper share an arm, whose two runs end 0.3% apart. That is 0.01 of a loss near 3.
"""


class Contrast(Frozen):
    arm: str
    against: str
    at: Point | None = None
    """Where the study ends, unless given."""


class Reference(Frozen):
    study: str
    claim: PositiveInt
    """Its number in that study."""

    def __str__(self) -> str:
        return f"claim {self.claim} of {self.study}"


class Claim(Contrast):
    says: str
    paper: str
    """The published value, in words."""
    source: Claimant = "paper"
    effect: float | None = None
    """The published value in the metric's unit, against which our direction and size are judged."""
    tolerance: NonNegativeFloat = 0
    """How far from `effect` a value may lie and still be of its size, if that is not `NOISE`."""
    test: Literal["worse", "better", "about", "no_worse_than", "within", "diverges", "stable"]
    metric: Metric = "val_loss"
    task: str | None = None
    """For accuracy: one task at the last checkpoint, in place of the mean over all tasks and checkpoints."""
    margin: PositiveFloat | None = None
    """In the metric's unit."""
    minus: Contrast | None = None
    """Test the difference between the claim's gap and this one."""
    technique: Reference | None = None
    """Where this claim says that a detail makes no difference, the claim that tests the whole technique."""
    onset: Count | None = None
    """The tokens by which the paper had seen such runs diverge."""
    headline: bool = False
    """The summary figure shows it, even if it is no effect on the loss that the paper states."""

    @model_validator(mode="after")
    def _check_test(self) -> "Claim":
        for key, tests in (("margin", ("no_worse_than", "within")), ("onset", ("diverges", "stable"))):
            if (getattr(self, key) is None) == (self.test in tests):
                raise ValueError(f"'{key}' is for the tests {' and '.join(tests)} only, and they need it")
        if self.task and self.metric != "accuracy":
            raise ValueError("'task' needs metric: accuracy")
        if self.test == "about" and not self.tolerance:
            raise ValueError("the test about needs an 'effect' and a 'tolerance'")
        if self.test == "about" and self.tolerance >= abs(self.effect or 0):
            raise ValueError("'tolerance' needs an 'effect' that is larger. Around 0, use the test within")
        if self.tolerance and self.effect is None:
            raise ValueError("'tolerance' needs an 'effect'")
        if self.technique and self.test != "within":
            raise ValueError("'technique' is for the test within only")
        if self.effect is not None and self.onset:
            raise ValueError(f"the test {self.test} has no size, so it takes no 'effect'")
        if self.effect is not None and self.is_directional and self.effect * self.sign <= 0:
            raise ValueError(f"the test {self.test} needs an 'effect' {self.rule}, since negative is worse")
        return self

    @property
    def is_directional(self) -> bool:
        return self.test in ("worse", "better")

    @property
    def validates(self) -> bool:
        """Whether it tests a validation loss."""
        return self.metric in ("val_loss", "nats") and not self.onset

    @property
    def sign(self) -> float:
        """That of the claimed effect, or 0 if it claims none."""
        if self.is_directional:
            return -1 if self.test == "worse" else 1
        return math.copysign(1, self.effect) if self.effect and self.test != "within" else 0

    @property
    def leeway(self) -> float:
        """The tolerance of the published value."""
        return self.tolerance or NOISE[self.unit]

    @property
    def band(self) -> tuple[float, float] | None:
        """The values that have the claimed size."""
        if self.test == "within" and self.margin:
            return -self.margin, self.margin
        return (self.effect - self.leeway, self.effect + self.leeway) if self.effect else None

    @property
    def region(self) -> tuple[float, float]:
        """The values that pass the test."""
        if self.test in ("about", "within") and self.band:
            return self.band
        return (-math.inf, 0) if self.test == "worse" else (-(self.margin or 0), math.inf)

    @property
    def trivial(self) -> tuple[float, float]:
        """The values that are too small to matter."""
        return -NOISE[self.unit], NOISE[self.unit]

    @property
    def tenable(self) -> tuple[float, float]:
        """The values that do not contradict it."""
        limits = (*self.region, *(self.band or ()), *(self.trivial if self.is_directional else ()))
        return min(limits), max(limits)

    @property
    def rule(self) -> str:
        """The test in a few words."""
        if self.onset:
            span = "diverges within" if self.test == "diverges" else "stable for"
            return f"{span} {console.count(self.onset)} tokens"
        if self.test == "about":
            return f"{self.effect:+g} ± {self.tolerance:g}{self.unit}"
        if self.margin:
            margin = f"{self.margin:g}{self.unit}"
            return f"within ±{margin}" if self.test == "within" else f"above -{margin}"
        return "below 0" if self.test == "worse" else "above 0"

    @property
    def unit(self) -> str:
        return UNITS[self.metric]

    @property
    def gaps(self) -> tuple[Contrast, ...]:
        return (self, self.minus) if self.minus else (self,)

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(name for gap in self.gaps for name in (gap.arm, gap.against)))


def runs_by_seed(claim: Claim, arms: Mapping[str, Seeds]) -> dict[int, dict[str, Result]]:
    """The claim's arms, for each seed that all of them have."""
    shared = sorted(set.intersection(*(set(arms[name]) for name in claim.arms)))
    return {seed: {name: arms[name][seed] for name in claim.arms} for seed in shared}


def has_diverged(result: Result) -> bool:
    """The trainer never sees what its last update did, but the last validation does."""
    return result.status == "diverged" or None in result.validation.loss[-1:]


def obstacles(
    claim: Claim, runs: Sequence[Mapping[str, Result]], end: float, scored_at: Sequence[float]
) -> Iterator[str]:
    """Why the runs, given seed by seed, cannot be compared."""
    for results in runs:
        mixes = {result.lineage.mix for result in results.values()}
        if len({(result.lineage.mix, result.data_fingerprint) for result in results.values()}) > len(mixes):
            yield "the arms were trained on different data"
    for gap in claim.gaps:
        at = gap.at or end
        pairs = [(results[gap.arm], results[gap.against]) for results in runs]
        sound = [pair for pair in pairs if not any(each.diverged_by(_step(each, at)) for each in pair)]
        if claim.metric == "accuracy":
            yield from _score_obstacles(sound, at, claim.task, scored_at)
        elif claim.validates:
            yield from _validation_obstacles(sound, at)


def _validation_obstacles(pairs: Sequence[tuple[Result, Result]], at: float) -> Iterator[str]:
    """A loss is that of the last validation up to the claim's point, and each run has its own interval."""
    for pair in pairs:
        if any(each.step < _step(each, at) for each in pair):
            continue
        used = [
            max((end for end in each.validation.steps if end <= _step(each, at)), default=0) for each in pair
        ]
        for each, step in zip(pair, used, strict=True):
            if step <= each.lineage.branch_step < _step(each, at):
                yield f"an arm has no validation between its start and step {_step(each, at)}"
        if used[0] != used[1] and _step(pair[0], at) == _step(pair[1], at):
            yield "the arms were validated at different steps"


def _score_obstacles(
    pairs: Sequence[tuple[Result, Result]], at: float, task: str | None, scored_at: Sequence[float]
) -> Iterator[str]:
    counted = set()
    for arm, baseline in pairs:
        last = _step(baseline, at)
        for step, names in (*arm.failed.items(), *baseline.failed.items()):
            if (step == last and task in names) if task else step <= last:
                yield f"{task or names[0]} failed at step {step}, or has no score for each item"
        scores = _paired_scores(arm, baseline, at, task)
        if not task:
            steps = arm.accuracy.keys() & baseline.accuracy.keys()
            if any(arm.accuracy[step].keys() != baseline.accuracy[step].keys() for step in steps):
                yield "a task was scored in only one arm"
            first = max(arm.lineage.branch_step, baseline.lineage.branch_step)
            for step in (_step(baseline, point) for point in scored_at):
                if scores and first < step <= last and step not in steps:
                    yield f"step {step} has not been scored in both arms"
        if any(ours.protocol != theirs.protocol for ours, theirs in scores):
            yield "the arms were scored on different items or settings"
        if scores and not any(theirs.above_chance for _, theirs in scores):
            yield AT_CHANCE
        counted |= {tuple(sorted(theirs.protocol for _, theirs in scores))} - {()}
    if len(counted) > 1:
        yield "the seeds were scored on different tasks or checkpoints, or marked differently"


def _step(result: Result, at: float) -> int:
    return resolve(at, result.config.train.steps)


def contrast(claim: Claim, results: Mapping[str, Result], end: float) -> float | None:
    def measure(gap: Contrast) -> float | None:
        arm, baseline, at = results[gap.arm], results[gap.against], gap.at or end
        if claim.metric == "accuracy":
            return accuracy_difference(arm, baseline, at, claim.task)
        return loss_difference(arm, baseline, claim.metric, at)

    first, second = measure(claim), measure(claim.minus) if claim.minus else 0.0
    return None if first is None or second is None else first - second


def loss_difference(arm: Result, baseline: Result, metric: Metric, at: float) -> float | None:
    """Infinite if one of them had diverged by then, NaN if both, None if one has not got there."""
    ours, theirs = loss_at(arm, metric, at), loss_at(baseline, metric, at)
    if ours is None or theirs is None:
        return None
    return theirs - ours if metric == "nats" or math.isinf(theirs) else 100 * (theirs - ours) / theirs


def loss_at(result: Result, metric: Metric, at: float) -> float | None:
    steps = result.config.train.steps
    step = resolve(at, steps)
    if result.diverged_by(step):
        return math.inf
    if result.step < step:
        return None
    if metric == "loss":
        first = min(resolve(max(at - LOSS_WINDOW, 0.0), steps), step - 1)
        values = [loss for end, loss in result.training.points().items() if first < end <= step]
    else:
        values = [loss for end, loss in result.validation.points().items() if end <= step][-1:]
    return fmean(math.inf if value is None else value for value in values) if values else None


def accuracy_difference(arm: Result, baseline: Result, at: float, task: str | None = None) -> float | None:
    """Tasks on which the baseline is at chance are left out: they would pull the mean to zero."""
    if task and not any(task in scores for each in (arm, baseline) for scores in each.accuracy.values()):
        return None
    last = _step(baseline, at)
    theirs_lost, ours_lost = (math.inf if each.diverged_by(last) else 0.0 for each in (baseline, arm))
    if theirs_lost or ours_lost:
        return theirs_lost - ours_lost
    scores = _paired_scores(arm, baseline, at, task)
    informative = [ours.score - theirs.score for ours, theirs in scores if theirs.above_chance]
    return fmean(informative) if informative else None


def _paired_scores(
    arm: Result, baseline: Result, at: float, task: str | None
) -> list[tuple[Accuracy, Accuracy]]:
    """None at all until both have been scored at the end."""
    last = _step(baseline, at)
    if last not in arm.accuracy or last not in baseline.accuracy:
        return []
    return [
        (arm.accuracy[step][name], theirs)
        for step, scores in baseline.accuracy.items()
        for name, theirs in scores.items()
        if name in arm.accuracy.get(step, {})
        if (step <= last if task is None else (step, name) == (last, task))
    ]
