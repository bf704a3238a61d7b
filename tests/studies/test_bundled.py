"""Every arm of every study in conf/study, at every scale."""

import functools
import re
from pathlib import Path
from statistics import fmean

import pytest
from scipy import stats

from repro.data.mix import load_mix
from repro.models.counts import parameters, training_flops
from repro.planning.forecast import make_forecast
from repro.studies.claims import NOISE, Claim
from repro.studies.definition import load_registration, load_scale, load_study, study_names
from repro.studies.design import compose_designs
from repro.studies.power import as_markdown, as_yaml, calculate
from repro.studies.publishing.publish import publication
from repro.studies.stored import Results

ROOT = Path(__file__).resolve().parents[2]
VARY_THE_SHAPE = ("rounding_by_batch", "gap_by_width")


@functools.cache
def designs(scale):
    studies = [study for study in map(load_study, study_names()) if study.runs_at(scale)]
    return {each.study.name: each for each in compose_designs(studies, load_scale(scale))}


def planned(scale):
    """`repro plan` of each distinct arm."""
    arms = {
        (arm.arm_key, each.setting): arm.config
        for each in designs(scale).values()
        for arm in each.arms.values()
    }
    return [make_forecast(config, load_mix(config.data.mix)) for config in arms.values()]


@pytest.fixture(scope="module")
def generated():
    return publication(ROOT / "results")


def test_the_table_and_its_figures_are_not_stale(generated):
    assert generated.stale() == [], "run `repro claims`"
    assert generated.unused == [], "a config has changed under these results"


def test_untestable_claims_and_those_of_others_are_listed_apart(generated):
    sections = {part.partition("\n")[0]: part for part in generated.page.split("\n## ")}
    papers = sections["The paper's claims"]
    assert sections["Claims that a scale cannot test"].count("untestable at this scale") == 11
    assert not re.search("00B tokens|1T tokens|Quartet|blog|not studied", papers)
    assert "Quartet II" in sections["Claims of other work"] and "not studied" in sections["Our own questions"]


class Evidence:
    """What results/ says, by study and by the number of the claim. The README and the report rest on it."""

    def __init__(self, generated):
        self.rows = {(row.study.name, row.study.claims.index(row.claim) + 1): row for row in generated.rows}

    def claim(self, study, number):
        return self.rows[study, number].finding

    def claims(self, study):
        return [row.finding for (name, _), row in self.rows.items() if name == study]

    def arms(self, study):
        fresh = (row for (name, _), row in self.rows.items() if name == study and row.registration)
        return next(fresh).entry.report.arms

    def gaps(self, study, arm, baseline, curve="validation"):
        """In percent for each seed, from the stored losses alone. Negative is worse."""
        arms = self.arms(study)
        return [
            100 * (1 - getattr(run, curve).loss[-1] / getattr(arms[baseline][seed], curve).loss[-1])
            for seed, run in arms[arm].items()
        ]

    def fp4_share(self, study):
        config = next(iter(self.arms(study)["nvfp4"].values())).config
        return make_forecast(config, load_mix(config.data.mix)).cost.fp4_share_of_linears


@pytest.fixture(scope="module")
def found(generated):
    return Evidence(generated)


def near(value):
    """Equal to a figure that is printed with two decimals."""
    return pytest.approx(value, abs=0.005)


def test_the_findings_come_from_tiny_models_that_cannot_test_divergence(generated):
    assert {row.scale for row in generated.rows} == {"cpu"}
    sizes = {row.entry.report.size for row in generated.rows if row.claim.source == "paper"}
    assert {size.split()[0] for size in sizes} == {"88.5k", "234k", "1.61M"}
    assert all(row.finding.verdict.startswith("untestable") for row in generated.rows if row.claim.onset)


def test_the_shallow_hybrids_gap_is_twice_as_large_at_the_papers_share_of_fp4(found):
    assert (found.fp4_share("figure2"), found.fp4_share("figure6")) == near((0.69, 0.85))
    assert found.claim("figure2", 2).estimate == near(-1.41)
    assert fmean(found.gaps("figure6", "nvfp4", "bf16")) == near(-2.53)
    assert found.claim("figure6", 1).size == "larger"


def test_paper_depth_has_the_12bs_blocks_and_placement(found):
    ours = found.arms("paper_depth")["nvfp4"][2000].config
    theirs = compose_designs([load_study("figure2")], load_scale("paper"))[0].arms["nvfp4"].config
    assert (ours.model.pattern, ours.bf16_blocks) == (theirs.model.pattern, theirs.bf16_blocks)
    assert [phase.until for phase in load_mix(ours.data.mix).phases] == [0.7, 0.9, 1]
    assert (found.fp4_share("paper_depth"), found.fp4_share("gap_by_width")) == near((0.83, 0.67))


def test_at_the_papers_depth_the_gap_is_smaller_and_the_mirrored_placement_gains_nothing(found):
    for arm, baseline, expected in (
        ("nvfp4", "fp8", (-0.90, -1.12, -0.67)),
        ("mirrored", "nvfp4", (-0.06, -0.20, 0.08)),
    ):
        gaps = found.gaps("paper_depth", arm, baseline)
        assert (fmean(gaps), *stats.ttest_1samp(gaps, 0).confidence_interval()) == near(expected)
    assert found.claim("paper_depth", 2).size == "smaller"


def test_the_readmes_figure_has_all_its_rows_and_says_how_small_the_models_are(generated):
    figure = generated.figures["figures/findings.svg"]
    assert "88.5k to 1.61M parameters" in figure.title
    assert [round(fmean(each.values), 1) for each in figure.effects] == [
        -0.9,
        -1.4,
        -2.5,
        -1.9,
        -4.3,
        -3.1,
        2.2,
        -0.1,
    ]


def test_validating_in_bf16_narrows_the_gap(found):
    assert fmean(found.gaps("figure2", "nvfp4", "fp8", "validation_bf16")) == near(-1.04)
    at_decay, final, late = found.claim("figure2", 1), found.claim("figure2", 2), found.claim("figure7", 5)
    assert [each.dissent.estimate for each in (at_decay, final, late)] == near([-0.59, -1.04, 0.01])


def test_no_detail_of_a_technique_without_effect_counts_as_reproduced(found):
    details = [row for row in found.rows.values() if row.claim.technique]
    assert [row.finding.verdict for row in details] == ["uninformative at this scale"] * 7


def test_quartet_ii_closes_as_much_of_the_gap_as_its_authors_found(found):
    bf16, paper = (found.arms("gap_by_width")[name] for name in ("bf16", "nvfp4"))
    quartet = found.arms("recipe_ranking")["quartet2"]
    losses = ([arm[seed].validation.loss[-1] for arm in (bf16, paper, quartet)] for seed in bf16)
    ratios = [(theirs - plain) / (papers - plain) for plain, papers, theirs in losses]
    assert (fmean(ratios), *stats.ttest_1samp(ratios, 0).confidence_interval()) == near((0.72, 0.58, 0.86))


def test_the_first_blocks_need_bf16_more_than_the_last(found):
    gains = found.gaps("divergence_by_rate", "first4", "last4")
    assert min(gains) > 0
    assert (fmean(gains), *stats.ttest_1samp(gains, 0).confidence_interval()) == near((2.23, 1.36, 3.10))


def test_nvfp4_beats_mxfp4(found):
    assert found.claim("figure6", 2).interval.high < 0


def test_a_late_switch_closes_part_of_the_gap_through_the_forward_pass(found):
    both, forward, backward = (found.claim("figure7", number).interval for number in (1, 2, 4))
    assert found.claim("figure2", 2).interval.high < both.low < both.high < 0
    assert forward.low > max(backward.high, 0)


def test_removing_the_transform_or_stochastic_rounding_costs_nothing_measurable(found):
    for interval in (found.claim("figure4", number).interval for number in (3, 4)):
        assert -0.15 < interval.low < 0 < interval.high < 0.15


def test_stochastic_rounding_gains_nothing_at_any_batch_size(found):
    at_4k, at_32k, at_256k, trend = found.claims("rounding_by_batch")
    assert min(found.gaps("rounding_by_batch", "nearest_4k", "sr_4k")) > 0
    assert at_4k.estimate > at_32k.estimate > at_256k.estimate
    assert -0.82 / 3 < at_256k.interval.low < 0 < at_256k.interval.high
    assert trend.interval.low < 0 < trend.interval.high


def test_the_gap_shrinks_with_width(found):
    gaps = [fmean(found.gaps("gap_by_width", f"nvfp4{each}", f"bf16{each}")) for each in ("", "_64", "_96")]
    assert [round(gap, 1) for gap in gaps] == [-4.3, -2.3, -1.9]
    assert [each.direction for each in found.claims("gap_by_width")] == ["same"] * 2


def test_high_learning_rates_confirm_no_prediction(found):
    assert all(each.direction != "same" for each in found.claims("divergence_by_rate"))
    assert found.claim("divergence_by_rate", 2).direction == "opposite"
    runs = [(arm, run) for arm, seeds in found.arms("divergence_by_rate").items() for run in seeds.values()]
    stuck = [arm for arm, run in runs if abs(run.validation.loss[-1] - 5) < 0.25]
    diverged = [arm for arm, run in runs if run.status == "diverged"]
    assert (len(stuck), len(diverged)) == (19, 8)
    assert all(arm.endswith("_x25") for arm in stuck + diverged)


def test_the_later_recipes_beat_the_papers(found):
    ranking = {row.claim.arm: row.finding for key, row in found.rows.items() if key[0] == "recipe_ranking"}
    assert [each.verdict for each in ranking.values()] == ["reproduced at this scale"] * 8
    best = sorted(ranking, key=lambda arm: ranking[arm].estimate)[-3:]
    assert set(best) == {"quartet2", "mosaic", "row_scaled"}
    assert all(abs(ranking[arm].estimate - 1) < 0.3 for arm in best)
    assert max(ranking[arm].interval.low for arm in best) < min(ranking[arm].interval.high for arm in best)


def test_each_figure_plots_what_its_claims_test(generated):
    for row in (row for row in generated.rows if row.finding.estimate is not None):
        (effect,) = (each for each in row.entry.figure.effects if each.label == row.claim.says)
        assert fmean(effect.values) == pytest.approx(row.finding.estimate, abs=1e-4)
        assert row.claim.effect in (None, effect.paper)
    figure4, figure7 = (generated.figures[f"figures/figure{n}_cpu.svg"] for n in (4, 7))
    assert figure4.panels[1].title.endswith("Baseline: The full recipe")
    assert figure4.panels[1].bands[-1].label == "No stochastic rounding"
    assert figure7.panels[1].marks == {80: "decay", 82: "switch", 99: "switch"}


def test_each_panel_of_differences_has_one_baseline(generated, found):
    figure = generated.figures["figures/figure7_cpu_fresh_seeds.svg"]
    labels = {arm.label: name for name, arm in load_study("figure7").arms.items()}
    assert len(figure.panels) == 3
    for panel in figure.panels[1:]:
        baseline = labels[panel.title.rpartition("Baseline: ")[2]]
        for band in panel.bands:
            gaps = found.gaps("figure7", labels[band.label], baseline)
            assert band.points[-1][1] == pytest.approx(fmean(gaps), abs=1e-4)
    for row in (row for row in generated.rows if row.finding.estimate is not None and not row.claim.minus):
        (effect,) = (each for each in row.entry.figure.effects if each.label == row.claim.says)
        assert effect.panel == f"Baseline: {row.study.arms[row.claim.against].label}"


def test_a_figure_states_the_sizes_of_all_its_arms(generated):
    captions = {Path(file).stem: figure.caption for file, figure in generated.figures.items()}
    assert "88.5k to 597k parameters, 2.05M tokens" in captions["gap_by_width_cpu_fresh_seeds"]
    # The largest is 425 steps of 4,096 tokens, and then 75 of 262,144.
    assert "88.5k parameters, 2.05M to 21.4M tokens" in captions["rounding_by_batch_cpu_fresh_seeds"]


@pytest.mark.slow
def test_the_registration_is_what_the_power_calculation_gave_under_its_rules(monkeypatch):
    monkeypatch.setitem(NOISE, "%", 0)
    monkeypatch.setattr(Claim, "tenable", Claim.region)
    steps, spreads = calculate(load_registration("fresh_seeds"), Results(ROOT / "results"))
    assert (ROOT / "conf/registration/fresh_seeds.yaml").read_text().endswith(f"{as_yaml(steps)}\n")
    assert as_markdown(steps, spreads) in (ROOT / "results/registration.md").read_text()
    assert 13 < sum(step.hours for step in steps) <= 14


def test_each_effect_is_the_published_one():
    for study in map(load_study, study_names()):
        for claim in study.claims:
            if printed := re.fullmatch(r"(about )?([-+][\d.]+)%", claim.paper):
                assert (claim.effect, claim.leeway) == (float(printed[2]), 0.3)
                assert claim.test != "no_worse_than", "a size has two sides"


def test_each_figure_is_a_study_with_claims_and_enough_seeds():
    assert {f"figure{number}" for number in (2, 3, 4, *range(6, 15))} <= set(study_names())
    for study in map(load_study, study_names()):
        assert study.claims
        assert study.seeds_at(load_scale("cpu")) >= (
            5 if study.name in ("figure2", "figure6", "figure7") else 3
        )


@pytest.mark.parametrize(
    "scale", ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpu", "paper"))]
)
def test_the_arms_of_a_study_differ_and_share_their_start(scale):
    for design in designs(scale).values():
        arms = design.arms.values()
        assert len({arm.arm_key for arm in arms}) == len(arms), design.study.name
        shapes = {name: (arm.config.model, arm.config.tokens_per_step) for name, arm in design.arms.items()}
        assert len(set(shapes.values())) == (3 if design.study.name in VARY_THE_SHAPE else 1)
        for name, against in design.study.pairs.items():
            assert shapes[name] == shapes[against]
            assert design.arms[name].mix == design.arms[against].mix
            assert design.arms[name].config.optimizer == design.arms[against].config.optimizer


def test_cpu_arms_read_two_million_tokens_and_repeat_none():
    assert all(design.end == 1 for design in designs("cpu").values())
    for forecast in planned("cpu"):
        assert forecast.tokens >= 2_000_000
        assert (
            forecast.warnings == () or forecast.tokens >= 500 * 32_768
        )  # the large batches repeat their text


@pytest.mark.slow
def test_gpu_arms_have_about_100m_parameters_and_the_headline_takes_a_night():
    assert all(90e6 < forecast.parameters < 110e6 and not forecast.warnings for forecast in planned("gpu"))
    design = designs("gpu")["figure2"]
    config = design.arms["nvfp4"].config
    tokens = (
        len(design.arms) * design.study.seeds_at(design.scale) * config.train.steps * config.tokens_per_step
    )
    assert (
        tokens * training_flops(config.model, config.train.sequence_length) / (design.scale.tflops * 1e12)
        < 12 * 3600
    )


@pytest.mark.slow
def test_paper_arms_are_the_real_thing_and_pass_repro_plan():
    assert all(forecast.gpus > 1 and forecast.parameters > 1e9 for forecast in planned("paper"))
    figure4 = designs("paper")["figure4"]
    branch = figure4.arms["no_sr"]
    assert parameters(branch.config.model) == 12_310_001_152
    assert branch.branch_step * branch.config.tokens_per_step == pytest.approx(3.43e12, rel=1e-3)
