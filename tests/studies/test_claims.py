import numpy as np
import pytest
from scipy import stats

from repro.errors import UserError
from repro.parsing import parse
from repro.studies.claims import Claim
from repro.studies.stored import LossCurve
from repro.studies.verdicts import (
    chance_to_settle,
    control_false_discoveries,
    judge,
    smallest_detectable,
)
from tests.studies.made_up import made_up

YES, NO, OPEN = "reproduced at this scale", "contradicted at this scale", "unresolved"
SIGN, ABSENT, UNTESTABLE = (
    f"{each} at this scale" for each in ("direction only", "smaller or absent", "untestable")
)
DIVERGED = {"status": "diverged", "step": 40}


def claim(**fields):
    return parse(Claim, {"says": "", "paper": "", "arm": "ours", "against": "theirs"} | fields)


def finding(ours, theirs=None, planned=None, scored_at=(), **fields):
    """Each side holds a loss, or the fields of a result, for each seed."""

    def seeds(side):
        return {
            n: made_up(**each) if isinstance(each, dict) else made_up(each) for n, each in enumerate(side)
        }

    arms = {"ours": seeds(ours), "theirs": seeds(theirs or [2.0] * len(ours))}
    return judge(claim(**fields), arms, planned_seeds=planned or len(ours), scored_at=scored_at)


def behind(*percent):
    return [2 * (1 + each / 100) for each in percent]


def test_the_interval_is_students_t_on_the_paired_relative_differences():
    theirs, ours = np.array([2.0, 2.5, 3.1, 1.7]), np.array([2.03, 2.52, 3.16, 1.72])
    expected = stats.ttest_1samp(100 * (theirs - ours) / theirs, 0).confidence_interval()
    found = finding(list(ours), list(theirs), test="worse")
    assert (found.interval.low, found.interval.high) == pytest.approx(expected)
    assert found.verdict == YES  # unpaired, the spread between seeds would hide it


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_detectable_effect_is_detected_four_times_in_five(seeds):
    values = np.arange(seeds, dtype=float)
    draws = np.random.default_rng(0).normal(smallest_detectable(values), values.std(ddof=1), (40_000, seeds))
    assert np.mean(stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("gaps", "test", "margin", "verdict"),
    [
        ((1.0, 1.1, 1.2), "worse", None, YES),
        ((1.0, 1.1, 1.2), "better", None, NO),
        ((-1.0, -1.1, -1.2), "worse", None, NO),
        ((-1.0, -1.1, -1.2), "better", None, YES),
        ((0.1, 0.2, 2.0), "worse", None, OPEN),
        ((0.0, 0.0, 0.0), "worse", None, OPEN),
        ((1.0, 1.1, 1.2), "no_worse_than", 1.8, YES),
        ((1.0, 1.1, 1.2), "no_worse_than", 1.2, OPEN),
        ((1.0, 1.1, 1.2), "no_worse_than", 0.3, NO),
        ((-1.0, -1.1, -1.2), "no_worse_than", 0.3, YES),
        ((-1.0, -1.1, -1.2), "within", 0.3, NO),
        ((-0.05, 0.0, 0.05), "within", 0.3, YES),
        ((-1.0, 0.0, 1.0), "within", 0.3, OPEN),
    ],
)
def test_the_whole_interval_decides(gaps, test, margin, verdict):
    assert finding(behind(*gaps), test=test, margin=margin).verdict == verdict


def around(mean, half):
    """Five seeds whose 95% interval is `mean` ± `half`."""
    shape = np.arange(-2, 3)
    return behind(*-(mean + shape * half / stats.ttest_1samp(shape, 0).confidence_interval().high))


ABOUT = {"test": "about", "effect": -1.5, "tolerance": 0.3}


@pytest.mark.parametrize(
    ("mean", "half", "fields", "expected"),
    [
        (0, 0.1, ABOUT, (NO, "open", "smaller")),
        (-1.47, 0.13, ABOUT, (YES, "same", "consistent")),
        (-2.64, 0.4, ABOUT, (NO, "same", "larger")),
        (-1.5, 1, ABOUT, (OPEN, "same", "consistent")),
        (2.44, 0.47, {"test": "better", "effect": 0.24}, (SIGN, "same", "larger")),
        (0.45, 0.12, {"test": "better", "effect": 0.9, "tolerance": 0.3}, (SIGN, "same", "smaller")),
        (0.55, 0.12, {"test": "better", "effect": 0.9, "tolerance": 0.3}, (YES, "same", "consistent")),
        (0.03, 0.17, {"test": "worse", "effect": -0.82}, (ABSENT, "open", "smaller")),
        (0.03, 0.17, {"test": "worse"}, (OPEN, "open", None)),
        (-0.4, 1, {"test": "worse", "effect": -0.82}, (OPEN, "open", "open")),
        (0.83, 0.3, {"test": "worse", "effect": -0.18}, (NO, "opposite", None)),
        # A published value is uncertain by 0.3, whether or not the claim says so.
        (0.34, 0.18, {"test": "better", "effect": 0.56}, (YES, "same", "consistent")),
        (0.07, 0.17, {"test": "better", "effect": 0.44}, (OPEN, "open", "open")),
        (0.34, 0.1, {"test": "better", "effect": 0.56, "tolerance": 0.1}, (SIGN, "same", "smaller")),
        (-1.17, 0.12, {"test": "no_worse_than", "margin": 1, "effect": -0.95}, (OPEN, "same", "consistent")),
        (-1.4, 0.12, {"test": "no_worse_than", "margin": 1, "effect": -0.95}, (NO, "same", "larger")),
        (-1.17, 0.12, {"test": "no_worse_than", "margin": 1}, (NO, None, None)),
        # An effect below 0.3 neither contradicts a claim nor gives it its direction.
        (0.06, 0.05, {"test": "worse"}, (ABSENT, "opposite", None)),
        (0.4, 0.15, {"test": "worse"}, (ABSENT, "opposite", None)),
        (0.4, 0.05, {"test": "worse"}, (NO, "opposite", None)),
        (-0.4, 0.05, {"test": "better"}, (NO, "opposite", None)),
        (0.02, 0.01, {"test": "better", "effect": 0.9}, (ABSENT, "same", "smaller")),
        (0.58, 0.2, {"test": "within", "margin": 0.3}, (NO, None, "larger")),
        (0.05, 0.2, {"test": "within", "margin": 0.3, "effect": 0.06}, (YES, None, "consistent")),
    ],
)
def test_direction_and_size_are_judged_apart(mean, half, fields, expected):
    found = finding(around(mean, half), **fields)
    assert (found.verdict, found.direction, found.size) == expected


def test_the_table_keeps_the_discoveries_of_benjamini_and_hochberg():
    sides = [around(-mean, 1) for mean in (3, 2, 1.3, 1.25, 1.1, 1.02, 0.9, 0.5, 0.3, 0.1)]
    alone = [(claim(test="worse"), finding(side, test="worse")) for side in sides]
    kept = stats.false_discovery_control([stats.ttest_1samp(side, 2).pvalue for side in sides]) <= 0.05
    corrected = [found for _, found in control_false_discoveries(alone)]
    assert [found.verdict == YES for found in corrected] == list(kept)
    assert 0 < kept.sum() < sum(found.verdict == YES for _, found in alone)
    assert corrected[5].note.startswith("reproduced before the correction; needs about")


def test_a_correction_never_turns_another_size_into_the_papers():
    fields = {"test": "worse", "effect": -3}
    nulls = [(claim(test="worse"), finding(around(0, 1), test="worse"))] * 8
    (_, found), *_ = control_false_discoveries(
        [(claim(**fields), finding(around(-4.4, 1), **fields)), *nulls]
    )
    assert (found.verdict, found.size) == (SIGN, "open")


@pytest.mark.parametrize(
    ("fields", "settles"),
    [
        ({"test": "worse"}, lambda low, high: (high < 0) | (low > 0)),
        ({"test": "worse", "effect": -0.5}, lambda low, high: (high < 0) | (low > -0.2)),
        ({"test": "worse", "effect": -0.1}, lambda low, high: (high < 0) | (low > 0)),
        (
            {"test": "no_worse_than", "margin": 0.1, "effect": -0.1},
            lambda low, high: (low > -0.1) | (high < -0.4),
        ),
        ({"test": "within", "margin": 0.4}, lambda low, high: (abs(low) > 0.4) == (abs(high) > 0.4)),
    ],
)
def test_the_chance_of_a_verdict_is_that_of_a_simulation(fields, settles):
    random = np.random.default_rng(0)
    draws = random.normal(random.normal(-0.2, 0.25, (20_000, 1)), 0.5, (20_000, 16))
    simulated = settles(*stats.ttest_1samp(draws, 0, axis=1).confidence_interval(0.975)).mean()
    assert chance_to_settle(claim(**fields), 16, 0.5, -0.2, 0.25, 0.025) == pytest.approx(simulated, abs=0.03)


def test_an_open_claim_says_how_many_seeds_it_needs():
    found = finding(around(-0.25, 1), test="worse", effect=-0.8)
    seeds, spread = int(found.note.split()[2]), np.std(found.tested, ddof=1)
    random = np.random.default_rng(0)
    draws = random.normal(random.normal(-0.25, spread / 5**0.5, (10_000, 1)), spread, (10_000, seeds))
    for count, enough in ((seeds, True), (2 * seeds // 3, False)):
        low, high = stats.ttest_1samp(draws[:, :count], 0, axis=1).confidence_interval()
        assert (np.mean((high < 0) | (low > -0.5)) > 0.79) == enough
    assert finding(around(0, 0.01), test="within", margin=1).note == ""


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"test": "about", "effect": -1}, "needs an 'effect' and a 'tolerance'"),
        ({"test": "worse", "effect": 0.5}, "needs an 'effect' below 0"),
        ({"test": "about", "effect": -0.2, "tolerance": 0.3}, "that is larger"),
        ({"test": "worse", "tolerance": 0.3}, "needs an 'effect'"),
        ({"test": "worse", "technique": {"study": "figure4", "claim": 3}}, "for the test within"),
        ({"test": "stable", "onset": "1T", "effect": 1}, "has no size"),
    ],
)
def test_an_effect_that_cannot_be_judged_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        claim(**fields)


def test_more_seeds_are_not_asked_for_where_the_published_value_is_the_limit():
    assert finding(around(0.04, 0.07), test="worse", effect=-0.11).note.startswith("within the tolerance")


def test_one_seed_or_a_missing_seed_gives_a_value_but_no_verdict():
    alone, partial = finding(behind(1), test="worse"), finding(behind(1, 1.01), planned=3, test="worse")
    assert (alone.verdict, alone.interval, alone.estimate) == (OPEN, None, pytest.approx(-1))
    assert (partial.verdict, partial.note) == (OPEN, "1 of 3 seeds still to run")


def test_runs_that_have_not_reached_the_claims_point_are_not_run():
    assert finding([], test="worse").verdict == "not run"
    stopped = [{"loss": loss, "step": 60} for loss in behind(1, 1.01)]
    assert finding(stopped, test="worse").verdict == "not run"
    assert finding(stopped, test="worse", at="50%").verdict == YES


def test_a_gap_can_be_tested_against_an_earlier_one():
    widening = [{"loss": late, "early": 2.02} for late in behind(1.5, 1.52)]
    found = finding(widening, test="worse", minus={"arm": "ours", "against": "theirs", "at": "80%"})
    assert (found.verdict, found.estimate) == (YES, pytest.approx(-0.51))


def test_each_metric_has_its_own_unit_and_window():
    ours = [{"loss": 2.06, "early": 2.0}]
    assert finding(ours, test="worse").estimate == pytest.approx(-3)
    assert finding(ours, test="worse", metric="nats").estimate == pytest.approx(-0.06)
    assert finding(ours, test="worse", metric="loss").estimate == pytest.approx(-1)  # 3 of the 100 steps


@pytest.mark.parametrize("bad", [DIVERGED, {"loss": None}])
def test_a_diverged_seed_is_never_dropped(bad):
    found = finding([*behind(0.1, 0.11, 0.12), bad], test="no_worse_than", margin=1)
    assert (found.verdict, found.seeds, found.estimate, found.note) == (
        OPEN,
        4,
        None,
        "1 of 4 seeds diverged",
    )


def test_seeds_that_all_diverge_decide():
    assert finding([DIVERGED] * 3, test="no_worse_than", margin=1).verdict == NO
    assert finding([DIVERGED] * 3, test="worse").verdict == YES
    assert finding([2.0] * 3, [DIVERGED] * 3, test="worse").verdict == NO
    assert finding([DIVERGED] * 3, [DIVERGED] * 3, test="worse").verdict == OPEN


@pytest.mark.parametrize(
    ("ours", "onset", "diverges", "stable"),
    [
        ([2.0, 2.0], "1T", UNTESTABLE, UNTESTABLE),
        ([2.0, 2.0], "100k", NO, YES),
        ([DIVERGED, DIVERGED], "1T", YES, NO),
        ([DIVERGED, 2.0], "100k", OPEN, OPEN),
    ],
)
def test_no_divergence_says_nothing_before_the_papers_onset(ours, onset, diverges, stable):
    verdicts = [finding(ours, test=test, onset=onset).verdict for test in ("diverges", "stable")]
    assert verdicts == [diverges, stable]


def test_a_baseline_that_diverges_too_proves_nothing():
    assert finding([DIVERGED] * 2, [DIVERGED, 2.0], test="diverges", onset="1T").verdict == OPEN


def test_tasks_at_chance_count_for_nothing():
    def side(*scores):
        return [{"scores": {"easy": (score, 25), "hard": (25, 25)}} for score in scores]

    accuracy = {"metric": "accuracy", "test": "no_worse_than", "margin": 2}
    found = finding(side(57, 57.1), side(60, 60), **accuracy)
    assert (found.verdict, found.estimate) == (NO, pytest.approx(-2.95))
    hard = finding(side(60, 60), side(60, 60), task="hard", **accuracy)
    assert (hard.verdict, hard.note) == (UNTESTABLE, "the baseline is at chance")
    assert finding(side(60, 60), side(60, 60), task="mmlu_pro", **accuracy).verdict == "not run"


def test_a_task_that_one_arm_lacks_is_not_quietly_left_out():
    ours, theirs = [{"scores": {"a": (60, 25)}}] * 2, [{"scores": {"a": (60, 25), "b": (60, 25)}}] * 2
    assert finding(ours, theirs, metric="accuracy", test="no_worse_than", margin=2).verdict == OPEN


def test_seeds_that_were_marked_differently_are_not_pooled():
    old = {"scores": {"a": (60, 25)}}
    score = made_up(**old).accuracy[100]["a"].model_copy(update={"protocol": "another marking"})
    seeds = [old, {"accuracy": {100: {"a": score}}}]
    found = finding(seeds, seeds, metric="accuracy", test="no_worse_than", margin=2)
    assert (found.verdict, found.estimate) == (OPEN, None)


def test_a_task_or_a_checkpoint_without_scores_is_not_quietly_left_out():
    accuracy = {"metric": "accuracy", "test": "no_worse_than", "margin": 2}
    whole, more = {"scores": {"a": (60, 25)}}, {"scores": {"a": (60, 25), "b": (60, 25)}}
    failed = [whole | {"failed": {100: ("b",)}}] * 2
    assert finding([whole] * 2, [whole] * 2, **accuracy).verdict == YES
    assert finding(failed, failed, task="a", **accuracy).verdict == YES
    for found, note in (
        (finding(failed, failed, **accuracy), "b failed at step 100"),
        (finding(failed, failed, task="b", **accuracy), "b failed at step 100"),
        (finding([whole] * 2, [whole] * 2, scored_at=(0.5, 1.0), **accuracy), "step 50 has not been scored"),
        (finding([whole, more], [whole, more], **accuracy), "the seeds were scored on different tasks"),
    ):
        assert (found.verdict, found.note[: len(note)]) == (OPEN, note)


def test_a_run_that_ends_in_nan_is_not_stable():
    assert finding([{"loss": None, "early": 2.0}] * 2, test="stable", onset="100k").verdict == NO


def test_an_extra_seed_that_diverged_waits_for_its_other_arm():
    found = finding([*behind(0.1, 0.11), DIVERGED], [2.0, 2.0, {"step": 60}], 2, test="within", margin=1)
    assert (found.verdict, found.note) == (OPEN, "1 of 3 seeds still to run")


@pytest.mark.parametrize(("steps", "note"), [((0, 40, 100), "different steps"), ((0, 100), "no validation")])
def test_losses_of_different_steps_are_not_compared(steps, note):
    rare = {"validation": LossCurve(steps=steps, loss=(2.0,) * len(steps))}
    assert finding([rare] * 2, test="within", margin=1).verdict == YES
    found = finding([rare] * 2, test="within", margin=1, at="50%")
    assert (found.verdict, note in found.note) == (OPEN, True)


def test_arms_that_read_different_tokens_are_not_compared():
    found = finding([{"loss": loss, "data_fingerprint": "other"} for loss in behind(1, 1.01)], test="worse")
    assert (found.verdict, found.estimate) == (OPEN, None)


@pytest.mark.parametrize("fields", [{"test": "within"}, {"test": "worse", "margin": 1}, {"test": "stable"}])
def test_a_claim_needs_exactly_what_its_test_uses(fields):
    with pytest.raises(UserError, match="is for the tests"):
        claim(**fields)
