"""A claim's verdict, by Student's t on the differences between its arms. docs/studies.md gives the rules.

One interval answers three questions: whether the claim passes its test, whether the effect has the published
direction, and whether it has the published size. To control false discoveries, a table widens that interval.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Literal

import numpy as np
from scipy.special import nctdtr, ndtri, stdtr, stdtrit

from repro import console
from repro.analysis.stats import Interval, seed_interval
from repro.studies.claims import AT_CHANCE, Claim, Seeds, contrast, has_diverged, obstacles, runs_by_seed
from repro.studies.stored import Result

ClaimVerdict = Literal[
    "reproduced at this scale",
    "direction only at this scale",
    "smaller or absent at this scale",
    "contradicted at this scale",
    "uninformative at this scale",
    "unresolved",
    "not run",
    "untestable at this scale",
]
Direction = Literal["same", "opposite", "open"]
RelativeSize = Literal["smaller", "consistent", "larger", "open"]

LEVEL, POWER = 0.05, 0.8
SEED_COUNTS = (4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 100, 150, 200, 300, 500, 1000)
"""A spread that a few seeds gave is too rough for finer steps."""


@dataclass(frozen=True)
class Judgement:
    verdict: ClaimVerdict
    note: str = ""
    seeds: int = 0
    estimate: float | None = None
    """In the metric's unit, like the 95% interval and the detectable effect."""
    interval: Interval | None = None
    detectable: float | None = None
    direction: Direction | None = None
    size: RelativeSize | None = None
    tested: tuple[float, ...] = ()
    """Each seed's difference, if the verdict rests on their interval."""
    vacuous: str = ""
    """Why passing the test would show nothing."""
    in_bf16: "Judgement | None" = None
    """For a validation loss, the same with a BF16 forward pass at validation."""

    @property
    def dissent(self) -> "Judgement | None":
        """What validating in BF16 gives, if that is another verdict."""
        return self.in_bf16 if self.in_bf16 and self.in_bf16.verdict != self.verdict else None


def judge(
    claim: Claim,
    arms: Mapping[str, Seeds],
    *,
    planned_seeds: int,
    first_seed: int = 0,
    end: float = 1.0,
    scored_at: Sequence[float] = (),
    technique: Judgement | None = None,
) -> Judgement:
    """Uses every seed there is, and gives no verdict before the planned ones are all in.

    `scored_at` holds the points at which the study evaluates its arms. `technique` is the finding on the
    claim that this one names as its technique.
    """
    runs = runs_by_seed(claim, arms)
    if obstacle := next(obstacles(claim, list(runs.values()), end, scored_at), None):
        hopeless = obstacle == AT_CHANCE
        return Judgement("untestable at this scale" if hopeless else "unresolved", obstacle, len(runs))
    found = {seed: contrast(claim, results, end) for seed, results in runs.items()}
    differences = {seed: value for seed, value in found.items() if value is not None}
    if not differences:
        return Judgement("not run")

    values = tuple(differences.values())
    finite = all(map(math.isfinite, values))
    interval = seed_interval(values) if finite and len(values) > 1 else None
    detectable = smallest_detectable(values) if interval and not claim.onset else None
    measured = Judgement(
        "unresolved", "", len(values), fmean(values) if finite else None, interval, detectable
    )
    # An extra seed that went wrong counts even while its other arm is unfinished.
    lost = (seed for seed, results in runs.items() if any(map(has_diverged, results.values())))
    needed = {*range(first_seed, first_seed + planned_seeds), *lost}
    if missing := needed - set(differences):
        return replace(measured, note=f"{len(missing)} of {len(needed)} seeds still to run")
    if len(values) == 1:
        return replace(measured, note="one seed gives no verdict")
    if claim.onset:
        pairs = [(arms[claim.arm][seed], arms[claim.against][seed]) for seed in differences]
        verdict, note = _judge_divergence(claim, claim.onset, pairs)
        return replace(measured, verdict=verdict, note=note)
    if not finite:
        return _judge_diverged(claim, measured, values)
    return _at_level(claim, replace(measured, tested=values, vacuous=_vacuous(claim, technique)), LEVEL)


def _vacuous(claim: Claim, technique: Judgement | None) -> str:
    """That a detail makes no difference says something only if the whole technique would fail that test."""
    if technique is None:
        return ""
    if not technique.tested:
        return f"{claim.technique} has not measured the technique itself"
    has_effect = _outside(seed_interval(technique.tested), claim.region)
    return "" if has_effect else f"{claim.technique} shows no such effect of the technique itself"


def control_false_discoveries(findings: Sequence[tuple[Claim, Judgement]]) -> list[tuple[Claim, Judgement]]:
    """The findings of one table, after Benjamini and Hochberg's procedure on all the tests behind them.

    The table that validating in BF16 would give is corrected by itself.
    """
    in_bf16 = _corrected([(claim, found.in_bf16 or found) for claim, found in findings])
    return [
        (claim, replace(found, in_bf16=found.in_bf16 and other))
        for (claim, found), (_, other) in zip(_corrected(findings), in_bf16, strict=True)
    ]


def _corrected(findings: Sequence[tuple[Claim, Judgement]]) -> list[tuple[Claim, Judgement]]:
    """If it rejects R of m hypotheses, those are just what an interval at `LEVEL` * R / m excludes."""
    from scipy.stats import false_discovery_control  # here, since it is slow to import

    tests = [p for claim, found in findings if found.tested for p in _p_values(claim, found.tested)]
    if not tests:
        return list(findings)
    level = LEVEL * max(int((np.atleast_1d(false_discovery_control(tests)) <= LEVEL).sum()), 1) / len(tests)
    corrected = []
    for claim, alone in findings:
        found = _at_level(claim, alone, level) if alone.tested else alone
        if found.verdict != alone.verdict:
            before = f"{alone.verdict.removesuffix(' at this scale')} before the correction"
            found = replace(found, note="; ".join(filter(None, (before, found.note))))
        corrected.append((claim, found))
    return corrected


def _p_values(claim: Claim, values: Sequence[float]) -> list[float]:
    """Two-sided, against the nearest limit of each question. Questions that share that limit count once."""
    mean, error = fmean(values), stdev(values) / math.sqrt(len(values))
    test = claim.region if claim.region[0] <= mean <= claim.region[1] else claim.tenable
    questions = filter(None, (test, claim.band, (0,) if claim.sign else None))
    limits = {min(each, key=lambda limit: abs(limit - mean)) for each in questions}
    return [
        float(2 * stdtr(len(values) - 1, -abs(limit - mean) / error)) if error else float(limit == mean)
        for limit in limits
    ]


def _at_level(claim: Claim, measured: Judgement, level: float) -> Judgement:
    wide = seed_interval(measured.tested, level)
    found = _decide(claim, measured, wide, seed_interval(measured.tested))
    if found.vacuous and found.verdict != "contradicted at this scale":
        return replace(found, verdict="uninformative at this scale", note=found.vacuous)
    if found.verdict != "unresolved":
        return replace(found, note="")
    if found.size == "consistent" and (claim.is_directional or _outside(wide, claim.region)):
        return replace(found, note="within the tolerance of the published value")
    seeds = seeds_needed(claim, measured.tested, level)
    return replace(found, note=f"needs {f'about {seeds}' if seeds else f'over {SEED_COUNTS[-1]}'} seeds")


def _decide(claim: Claim, measured: Judgement, wide: Interval, plain: Interval) -> Judgement:
    """`wide` must show a difference, and `plain` a match: a correction must not make agreement easier."""
    direction: Direction | None = None
    if claim.sign:
        side = (wide.low > 0) - (wide.high < 0)
        direction = "open" if not side else "same" if side == claim.sign else "opposite"
    size: RelativeSize | None = None
    if (band := claim.band) and direction != "opposite":
        if _outside(wide, band):
            beyond = not claim.sign or (wide.low > band[1]) == (claim.sign > 0)
            size = "larger" if beyond else "smaller"
        elif _inside(wide, band) or (direction == "same" and not _outside(plain, band)):
            size = "consistent"
        else:
            size = "open"
    verdict: ClaimVerdict = "unresolved"
    if _outside(wide, claim.tenable):
        verdict = "contradicted at this scale"
    elif claim.is_directional and size == "smaller" and _inside(wide, claim.trivial):
        verdict = "smaller or absent at this scale"
    elif _inside(wide, claim.region):
        differs = claim.is_directional and size not in (None, "consistent")
        verdict = "direction only at this scale" if differs else "reproduced at this scale"
    elif claim.is_directional and (size == "smaller" or direction == "opposite"):
        verdict = "smaller or absent at this scale"
    return replace(measured, verdict=verdict, direction=direction, size=size)


def _inside(interval: Interval, limits: tuple[float, float]) -> bool:
    floor, ceiling = limits
    return (floor < interval.low or floor == -math.inf) and (interval.high < ceiling or ceiling == math.inf)


def _outside(interval: Interval, limits: tuple[float, float]) -> bool:
    return interval.high < limits[0] or interval.low > limits[1]


def smallest_detectable(values: Sequence[float]) -> float:
    """The true difference that a two-sided test at 5% finds four times in five, at this spread and count."""
    from scipy.optimize import brentq  # here, so that a refusal need not wait for it

    degrees = len(values) - 1
    critical = stdtrit(degrees, 1 - LEVEL / 2)
    # The far tail is left out: at this power it holds less than a millionth.
    shift = brentq(lambda each: nctdtr(degrees, each, critical) - (1 - POWER), 0, 2 * critical + 2)
    return shift * stdev(values) / math.sqrt(len(values))


def seeds_needed(claim: Claim, values: Sequence[float], level: float) -> int | None:
    """How many seeds would give a verdict four times in five. None if that is too many to run."""
    if not (spread := stdev(values)):
        return None
    mean, doubt = fmean(values), spread / math.sqrt(len(values))
    more = (count for count in SEED_COUNTS if count > len(values))
    return next((n for n in more if chance_to_settle(claim, n, spread, mean, doubt, level) >= POWER), None)


def chance_to_settle(
    claim: Claim, seeds: int, spread: float, mean: float, doubt: float, level: float
) -> float:
    """That so many new seeds give a verdict, if the true difference is normal around `mean` by `doubt`.

    `spread` is the deviation between seeds. A shifted t stands in for the noncentral one.
    """
    truth = mean + doubt * ndtri((np.arange(50) + 0.5) / 50)
    critical, error = stdtrit(seeds - 1, 1 - level / 2), spread / math.sqrt(seeds)

    def above(limit: float) -> np.ndarray:
        return stdtr(seeds - 1, np.clip((truth - limit) / error - critical, -1e6, 1e6))

    def below(limit: float) -> np.ndarray:
        return stdtr(seeds - 1, np.clip((limit - truth) / error - critical, -1e6, 1e6))

    floor, ceiling = claim.region
    passes = np.maximum(above(floor) + below(ceiling) - 1, 0)
    if not claim.is_directional:
        floor, ceiling = claim.tenable
    elif claim.band:  # it is enough to rule out the published size
        low, high = claim.band
        floor, ceiling = (max(floor, low), ceiling) if claim.sign > 0 else (floor, min(ceiling, high))
    return float(np.minimum(passes + below(floor) + above(ceiling), 1).mean())


def _judge_diverged(claim: Claim, measured: Judgement, values: Sequence[float]) -> Judgement:
    """A diverged seed counts as an infinite difference. That leaves no t, so only unanimous seeds decide."""
    note = f"{sum(not math.isfinite(value) for value in values)} of {len(values)} seeds diverged"
    if all(value == values[0] for value in values):
        point = Interval(values[0], values[0], values[0])
        measured = _decide(claim, measured, point, point)
    return replace(measured, note=note)


def _judge_divergence(
    claim: Claim, onset: int, pairs: Sequence[tuple[Result, Result]]
) -> tuple[ClaimVerdict, str]:
    if any(has_diverged(baseline) for _, baseline in pairs):
        return "unresolved", "the baseline diverged"
    diverged = sum(has_diverged(arm) for arm, _ in pairs)
    if diverged:
        note = f"{diverged} of {len(pairs)} seeds diverged"
    else:
        tokens = min(arm.tokens for arm, _ in pairs)
        note = f"no divergence in {console.count(tokens)} tokens"
        if tokens < onset:
            return "untestable at this scale", note
    if 0 < diverged < len(pairs):
        return "unresolved", note
    as_claimed = bool(diverged) == (claim.test == "diverges")
    return "reproduced at this scale" if as_claimed else "contradicted at this scale", note
