"""Every arm of every study in conf/study, at every scale."""

import functools
import re
from pathlib import Path
from statistics import fmean

import pytest

from repro.data.mix import load_mix
from repro.models.counts import parameters, training_flops
from repro.planning.forecast import make_forecast
from repro.studies.definition import load_registration, load_scale, load_study, study_names
from repro.studies.design import compose_designs
from repro.studies.power import as_markdown, as_yaml, calculate
from repro.studies.results.pages import progress
from repro.studies.results.publish import publication
from repro.studies.results.stored import Results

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
    return publication(ROOT)


def test_the_table_and_its_figures_are_not_stale(generated):
    assert generated.stale() == [], "run `repro claims`"
    assert generated.unused == [], "a config has changed under these results"


def test_untestable_claims_and_those_of_others_are_counted_apart(generated):
    page = generated.texts["docs/claims.md"]
    sections = {part.partition("\n")[0]: part for part in page.split("\n## ")}
    papers = sections["The paper's claims"]
    assert sections["Claims that a scale cannot test"].count("untestable at this scale") == 11
    assert not re.search("00B tokens|1T tokens|Quartet|blog|not studied", papers)
    assert "Quartet II" in sections["Claims of other work"] and "not studied" in sections["Our own questions"]
    listed = len(re.findall(r"^\| \d", papers, re.MULTILINE))
    assert f"| **All that this scale can test** | {listed} |" in generated.texts["REPRODUCE.md"]


def test_the_results_support_each_sentence_of_the_findings(generated):
    """If this fails after new runs, rewrite the paragraph in both pages to say what they found."""
    found = {(row.study.name, row.claim.says): row.finding for row in generated.rows if row.scale == "cpu"}

    def of(study, words):
        (finding,) = (each for (name, says), each in found.items() if name == study and words in says)
        return finding

    both, forward, backward = (of("figure7", each) for each in ("both", "alone helps", "backward"))
    to_fp8, to_bf16 = of("figure2", "ends about"), of("figure6", "behind BF16")
    earlier = of("figure2", "less than 1%")
    sizes = {row.entry.report.size for row in generated.rows if row.entry and row.claim.source == "paper"}
    verdicts = {row.finding.verdict.split()[0] for row in generated.rows if row.claim.source == "paper"}
    sentences = {
        "**Does the paper hold? In part, at a tiny scale.**": {"reproduced", "contradicted"} <= verdicts,
        "We trained models of 88.5k and 234k parameters on 2M to 3M tokens, with FP4 emulated on a CPU.": (
            sizes
            == {
                "88.5k parameters, 2.05M tokens",
                "234k parameters, 2.05M tokens",
                "234k parameters, 2.05M to 3.07M tokens",
            }
            and {row.scale for row in generated.rows} == {"cpu"}
        ),
        "NVFP4 ends about 1.5% behind FP8 in loss, as in the paper, though it just misses the paper's bound "
        "of 1% earlier in training.": (
            to_fp8.verdict.startswith("reproduced") and -1.3 < earlier.estimate < earlier.interval.high < -1
        ),
        "It beats MXFP4, but its gap to BF16 is larger than the paper's.": (
            of("figure6", "MXFP4 is worse").direction == "same" and to_bf16.size == "larger"
        ),
        "That gap shrinks in wider models, so any match in size may be luck.": (
            [each.direction for (name, _), each in found.items() if name == "gap_by_width"] == ["same"] * 2
        ),
        "A late switch to BF16 closes part of the gap to FP8, mostly through the forward pass.": (
            to_fp8.interval.high < both.interval.low < both.interval.high < 0
            and forward.interval.low > max(backward.interval.high, 0)
        ),
        "Removing stochastic rounding or the Hadamard transform costs far less than in the paper, "
        "or nothing.": all(
            of("figure4", words).size == "smaller" and of("figure4", words).interval.low > paper / 2
            for words, paper in (("stochastic", -0.82), ("Hadamard", -0.54))
        ),
        "These runs cannot show what happens at 12B parameters, whether training diverges after hundreds of "
        "billions of tokens, or how fast FP4 is.": all(
            row.finding.verdict.startswith("untestable") for row in generated.rows if row.claim.onset
        ),
    }
    assert [sentence for sentence, holds in sentences.items() if not holds] == []
    for page in ("README.md", "REPRODUCE.md"):
        assert " ".join(sentences) in " ".join(generated.texts[page].partition("\n## ")[0].split())


def test_the_results_support_each_bold_statement_of_the_explanations(generated):
    def study(name):
        rows = [row for row in generated.rows if row.study.name == name]
        assert {row.registration for row in rows} == {"fresh_seeds"}
        return {row.claim.arm: row.finding for row in rows}, rows[0].entry.report.arms

    ranking, _ = study("recipe_ranking")
    by_rate, arms = study("divergence_by_rate")
    best = sorted(ranking, key=lambda arm: ranking[arm].estimate)[-3:]
    ends = {arm: [run.validation.loss[-1] for run in runs.values()] for arm, runs in arms.items()}
    statuses = {arm: [run.status for run in runs.values()] for arm, runs in arms.items()}
    highest = [(arm, loss) for arm in arms if arm.endswith("_x25") for loss in ends[arm]]
    usual = [loss for arm in arms if "_x" not in arm for loss in ends[arm]]
    at_4k, at_32k, at_256k, trend = (
        row.finding for row in generated.rows if row.study.name == "rounding_by_batch"
    )
    _, batches = study("rounding_by_batch")
    by_width, widths = study("gap_by_width")
    gaps = [
        fmean(
            100 * (widths[f"nvfp4{width}"][seed].validation.loss[-1] / run.validation.loss[-1] - 1)
            for seed, run in widths[f"bf16{width}"].items()
        )
        for width in ("", "_64", "_96")
    ]
    statements = {
        "We found no gain at any of the three sizes.": all(
            each.interval.high > 0 for each in (at_4k, at_32k, at_256k)
        ),
        "At 4k tokens a step, nearest rounding is slightly better, on every seed.": all(
            run.validation.loss[-1] < batches["sr_4k"][seed].validation.loss[-1]
            for seed, run in batches["nearest_4k"].items()
        ),
        "The difference is inside our margin of 0.3%, as it is at 32k.": all(
            each.verdict.startswith("reproduced") for each in (at_4k, at_32k)
        ),
        "At 256k, our prediction is unresolved, but the interval rules out a gain of a third of the "
        "paper's.": at_256k.verdict.startswith("unresolved") and at_256k.interval.low > -0.82 / 3,
        "The estimate moves toward stochastic rounding as the batch grows, but five seeds cannot tell that "
        "trend from none.": (
            at_4k.estimate > at_32k.estimate > at_256k.estimate
            and trend.interval.low < 0 < trend.interval.high
        ),
        "Both predictions were confirmed.": (
            [each.verdict for each in by_width.values()] == ["reproduced at this scale"] * 2
        ),
        "NVFP4 ends 4.3% behind BF16 at width 32, 2.3% behind at 64, and 1.9% behind at 96.": (
            [round(gap, 1) for gap in gaps] == [4.3, 2.3, 1.9]
        ),
        "None of the six predictions was confirmed.": (
            len(by_rate) == 6 and all(each.direction != "same" for each in by_rate.values())
        ),
        "At five times the rate, no run diverged, and the arm that keeps only its first four blocks in BF16 "
        "gained ground.": (
            all(set(statuses[arm]) == {"finished"} for arm in arms if arm.endswith("_x5"))
            and by_rate["first4_x5"].direction == "opposite"
        ),
        "This arm also beats the stable one at the usual rate, on every seed.": all(
            first < last for first, last in zip(ends["first4"], ends["last4"], strict=True)
        ),
        "At 25 times the rate, 19 of the 20 runs ended with a loss near 5, where the usual rate reaches "
        "about 3.": (
            (sum(abs(loss - 5) < 0.25 for _, loss in highest), len(highest)) == (19, 20)
            and all(abs(loss - 3) < 0.25 for loss in usual)
        ),
        "The only run that learned more belongs to the stable arm": (
            [arm for arm, loss in highest if loss < 4.75] == ["last4_x25"]
        ),
        "it stopped only 8 of those 19 runs.": sum(each.count("diverged") for each in statuses.values()) == 8,
        "All seven beat the paper's recipe, and UE5M3 scales change little.": (
            [each.verdict for each in ranking.values()] == ["reproduced at this scale"] * 8
        ),
        "Quartet II, Mosaic NVFP4 and row-scaled NVFP4 gain the most, at about 1% each.": (
            set(best) == {"quartet2", "mosaic", "row_scaled"}
            and all(abs(ranking[arm].estimate - 1) < 0.3 for arm in best)
        ),
        "Their intervals overlap": (
            max(ranking[arm].interval.low for arm in best) < min(ranking[arm].interval.high for arm in best)
        ),
    }
    assert [statement for statement, holds in statements.items() if not holds] == []
    page = " ".join((ROOT / "docs/explanations.md").read_text().split())
    assert re.findall(r"\*\*(.+?)\*\*", page) == list(statements)


def test_the_registration_names_each_verdict_that_fresh_seeds_changed(generated):
    table = generated.texts["docs/claims.md"].partition("## Earlier results")[2]
    repeated = [line.split(" | ") for line in re.findall(r"^\| \d.*", table, re.MULTILINE)]
    settled = {cells[1]: cells[7] for cells in repeated if not cells[7].startswith("unresolved")}
    now = {row.claim.says: row.finding.verdict for row in generated.rows if row.registration}
    changed = [f"| {says} | {first} | {now[says]} |" for says, first in settled.items() if first != now[says]]
    page = (ROOT / "docs/registration.md").read_text()
    assert "---|\n" + "\n".join(changed).replace(" at this scale", "") + "\n\n" in page
    assert f"settled {len(settled)} of the {len(repeated)} claims" in page
    assert f"same verdict for {len(settled) - len(changed)} of those {len(settled)}" in page


def test_a_registration_under_way_counts_its_complete_studies(generated):
    entries = [row.entry for row in generated.rows if row.study.name in ("figure2", "figure4")]
    assert "2 are complete" in progress([load_registration("fresh_seeds")], entries)


def test_each_figure_plots_what_its_claims_test(generated):
    for row in (row for row in generated.rows if row.finding.estimate is not None):
        (effect,) = (each for each in row.entry.figure.effects if each.label == row.claim.says)
        assert fmean(effect.values) == pytest.approx(row.finding.estimate, abs=1e-4)
        assert row.claim.effect in (None, effect.paper)
    figure4, figure7 = (generated.figures[f"results/figures/figure{n}_cpu.svg"] for n in (4, 7))
    assert figure4.panels[1].bands[-1].label == "No stochastic rounding against The full recipe"
    assert figure7.panels[1].marks == {80: "decay", 82: "switch", 99: "switch"}


def test_a_figure_states_the_sizes_of_all_its_arms(generated):
    captions = {Path(file).stem: figure.caption for file, figure in generated.figures.items()}
    assert "88.5k to 597k parameters, 2.05M tokens" in captions["gap_by_width_cpu_fresh_seeds"]
    # The largest is 425 steps of 4,096 tokens, and then 75 of 262,144.
    assert "88.5k parameters, 2.05M to 21.4M tokens" in captions["rounding_by_batch_cpu_fresh_seeds"]


@pytest.mark.slow
def test_the_registration_is_what_the_power_calculation_gives():
    steps, spreads = calculate(load_registration("fresh_seeds"), Results(ROOT / "results"))
    assert (ROOT / "conf/registration/fresh_seeds.yaml").read_text().endswith(f"{as_yaml(steps)}\n")
    assert as_markdown(steps, spreads) in (ROOT / "docs/registration.md").read_text()
    assert 13 < sum(step.hours for step in steps) <= 14


def test_each_effect_is_the_published_one():
    for study in map(load_study, study_names()):
        for claim in study.claims:
            if printed := re.fullmatch(r"(about )?([-+][\d.]+)%", claim.paper):
                assert (claim.effect, bool(claim.tolerance)) == (float(printed[2]), bool(printed[1]))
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
