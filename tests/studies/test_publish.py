from dataclasses import replace
from xml.etree import ElementTree

import pytest
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextPath

from repro.schema import parse
from repro.studies.definition import Study, load_scale, load_study
from repro.studies.design import compose_designs
from repro.studies.results.drawing import Effect, StudyFigure, draw
from repro.studies.results.figure import study_figure
from repro.studies.results.stored import Results
from tests.analysis.builders import repro
from tests.studies.made_up import STUDY, made_up

PAGE = "# Title\n<!-- claims: begin -->\n<!-- claims: end -->\nWritten by hand.\n"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("repro.studies.results.publish.study_names", lambda _: ["figure2", "figure8"])
    (tmp_path / "REPRODUCE.md").write_text(PAGE)
    (tmp_path / "README.md").write_text(PAGE.replace("claims", "headline"))
    return tmp_path


def store(checkout, scale, losses, **fields):
    (design,) = compose_designs([load_study("figure2")], load_scale(scale))
    stored = Results(checkout / "results")
    for seed, loss in enumerate(losses):
        for arm, value in (("fp8", 2.0), ("nvfp4", loss)):
            result = made_up(
                value, lineage=design.arms[arm], seed=seed, step=1, setting=design.setting, **fields
            )
            steps = design.arms[arm].config.train.steps
            curve = result.validation.model_copy(
                update={"steps": (steps // 2, steps), "loss": (value, value)}
            )
            stored.add(result.model_copy(update={"status": "finished", "step": steps, "validation": curve}))


def rows(path, words):
    return [line for line in path.read_text().splitlines() if words in line]


def test_the_table_follows_the_results_and_knows_when_it_is_stale(checkout, capsys):
    page, figure = checkout / "docs/claims.md", checkout / "results/figures/figure2_cpu.svg"
    assert repro(capsys, "claims")[0] == repro(capsys, "claims", "--check")[0] == 0
    assert "| Unresolved | 0 | 0 | 0 |\n| Not run | 8 | 0 | 0 |" in page.read_text()

    store(checkout, "cpu", [2.028, 2.029, 2.030, 2.031, 2.032], hardware="<b>$a|b$")
    before = page.read_text()
    status, _, error = repro(capsys, "claims", "--check")
    assert (status, page.read_text()) == (1, before)
    assert "REPRODUCE.md, README.md, docs/claims.md, results/figures/effects_cpu.svg" in error
    assert "results/figures/figure2_cpu.svg" in error

    assert repro(capsys, "claims")[0] == repro(capsys, "claims", "--check")[0] == 0
    assert rows(page, "ends about 1.5%") == [
        "| 2 | NVFP4 ends about 1.5% behind FP8 | about -1.5% | -1.5 ± 0.3% | -1.50% (-1.60 to -1.40) | same "
        "| consistent | reproduced at this scale | cpu, emulated, 5 seeds |"
    ]
    assert "contradicted at this scale" in rows(page, "less than 1%")[0]
    assert "not run" in rows(page, "The base method diverges")[0]
    assert (checkout / "REPRODUCE.md").read_text().endswith("<!-- claims: end -->\nWritten by hand.\n")
    assert "| Reproduced | 1 | 0 | 0 |" in (checkout / "REPRODUCE.md").read_text()
    assert "test 8 of the paper's 8 claims, and 5 of those" in (checkout / "README.md").read_text()
    assert r"&lt;b&gt;\$a\|b\$" in page.read_text()
    assert "<b>$a|b$" in "".join(ElementTree.parse(figure).getroot().itertext())

    for result in (checkout / "results").glob("*/*.json"):
        result.unlink()
    (figure.parent / "mine.svg").write_text("<svg/>")
    assert repro(capsys, "claims")[0] == 0
    assert [path.name for path in figure.parent.iterdir()] == ["mine.svg"]


@pytest.mark.parametrize(
    ("part", "font"), [("title", {"size": 12, "weight": "bold"}), ("caption", {"size": 8.5})]
)
def test_a_long_title_or_caption_stays_on_the_page(part, font):
    text = "; ".join(f"CPU: Intel(R) Xeon(R) Processor @ 2.{n}0GHz, 1 core(s), AVX2" for n in range(6))
    figure = replace(StudyFigure("Short", "Short", [], [Effect("A claim", "", "%")]), **{part: text})
    page = ElementTree.fromstring(draw(figure))
    lines = [line for line in page.itertext() if "Xeon" in line or "AVX2" in line]
    assert " ".join(lines) == text
    widest = max(TextPath((0, 0), line, prop=FontProperties(**font)).get_extents().width for line in lines)
    assert widest < float(page.get("width").removesuffix("pt"))


def test_gpu_and_paper_results_get_rows_of_their_own(checkout, capsys):
    store(checkout, "gpu", [2.02, 2.021, 2.022])
    store(checkout, "paper", [2.03])
    assert repro(capsys, "claims")[0] == 0
    gpu, paper = rows(checkout / "docs/claims.md", "ends about 1.5%")
    assert "| contradicted at this scale | gpu, emulated, 3 seeds |" in gpu  # 1.05% is not about 1.5%
    assert (
        "| -1.50% | - | - | unresolved (1 of 2 seeds still to run) | paper, transformer_engine, 1 seed |"
        in paper
    )


def figure_of(results, **fields):
    return study_figure(
        "", "", parse(Study, STUDY | {"name": "small"} | fields), {"no_sr": {}} | results, 1.0
    )


def test_seeds_that_were_never_evaluated_do_not_hide_the_others():
    seeds = {0: made_up(scores={"task": (60, 25)}), 1: made_up(scores={"task": (62, 25)}), 2: made_up()}
    (panel,) = figure_of({"bf16": {}, "nvfp4": seeds}, metric="accuracy").panels
    assert [point[1:] for band in panel.bands for point in band.points] == [(61, 60, 62)]


def test_a_band_ends_where_its_first_seed_diverges():
    seeds = {0: made_up(), 1: made_up(status="diverged", step=40)}
    figure = figure_of({"bf16": {0: made_up(), 1: made_up()}, "nvfp4": seeds}, metric="loss")
    assert figure.panels[1].bands[0].points[-1][0] == 40
    assert (figure.effects[0].values, figure.effects[0].diverged) == ([0], 1)


def test_a_study_that_gives_the_papers_values_by_arm_gets_them_for_its_claims_contrast():
    arms = STUDY["arms"] | {"no_sr": STUDY["arms"]["no_sr"] | {"paper": -2}}
    claims = [*STUDY["claims"], STUDY["claims"][0] | {"arm": "no_sr", "against": "nvfp4"}]
    results = {name: {0: made_up(loss)} for name, loss in (("bf16", 1), ("nvfp4", 2), ("no_sr", 2.5))}
    effects = figure_of(results, arms=arms, claims=claims).effects
    assert [(each.values, each.paper) for each in effects] == [([-100], -1.5), ([-25], -0.5)]


def test_a_result_of_no_study_is_named(checkout, capsys):
    path = Results(checkout / "results").add(made_up())
    assert f"{path.name} belongs to no study" in repro(capsys, "claims")[2]


def test_a_page_without_its_markers_is_left_alone(checkout, capsys):
    (checkout / "REPRODUCE.md").write_text("<!-- claims: begin -->\nWritten by hand.\n")
    assert repro(capsys, "claims")[0] == 2
    assert (checkout / "REPRODUCE.md").read_text().endswith("Written by hand.\n")
    (checkout / "REPRODUCE.md").write_text(PAGE, encoding="utf-16")
    assert "REPRODUCE.md is not UTF-8" in repro(capsys, "claims")[2]
