import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import yaml
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextPath

from repro.parsing import parse
from repro.studies.definition import Study, load_scale, load_study, study_names
from repro.studies.design import compose_designs
from repro.studies.figures.content import study_figure
from repro.studies.figures.drawing import Effect, StudyFigure, draw
from repro.studies.stored import Results
from tests.analysis.builders import repro
from tests.studies.made_up import STUDY, made_up

MINE = {
    "title": "My own",
    "experiment": "hybrid_12b",
    "baseline": "fp8",
    "arms": {name: {"label": name, "precision": name} for name in ("fp8", "nvfp4")},
    "claims": [{"says": "Mine is worse", "paper": "not studied", "arm": "nvfp4", "test": "worse"}],
}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("repro.studies.publishing.publish.study_names", lambda _: ["figure2", "figure8"])
    (tmp_path / "results").mkdir()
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
    page, figure = checkout / "results/claims.md", checkout / "results/figures/figure2_cpu.svg"
    assert repro(capsys, "claims")[0] == repro(capsys, "claims", "--check")[0] == 0
    assert page.read_text().endswith("`figure2`, `figure8`\n")

    store(checkout, "cpu", [2.028, 2.029, 2.030, 2.031, 2.032], hardware="<b>$a|b$")
    before = page.read_text()
    status, _, error = repro(capsys, "claims", "--check")
    assert (status, page.read_text()) == (1, before)
    assert "results/claims.md, results/figures/effects_cpu.svg" in error
    assert "results/figures/figure2_cpu.svg" in error

    assert repro(capsys, "claims")[0] == repro(capsys, "claims", "--check")[0] == 0
    drawn = figure.stat().st_mtime_ns
    assert (repro(capsys, "claims")[0], figure.stat().st_mtime_ns) == (0, drawn)
    assert rows(page, "ends about 1.5%") == [
        "| 2 | NVFP4 ends about 1.5% behind FP8 | about -1.5% | -1.5 ± 0.3% | -1.50% (-1.60 to -1.40) | same "
        "| consistent | reproduced at this scale | cpu, emulated, 5 seeds |"
    ]
    assert "contradicted at this scale" in rows(page, "less than 1%")[0]
    assert rows(page, "`figure8`") == ["`figure8`"]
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
    gpu, paper = rows(checkout / "results/claims.md", "ends about 1.5%")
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


def test_your_own_study_gets_a_table_in_your_own_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    conf = tmp_path / "my_conf"
    (conf / "study").mkdir(parents=True)
    (conf / "study/mine.yaml").write_text(yaml.safe_dump(MINE))
    monkeypatch.setattr(
        "repro.studies.publishing.publish.study_names",
        lambda dirs: set(study_names(dirs)) - set(study_names()),
    )
    store(tmp_path, "cpu", [2.02, 2.021, 2.022])
    (tmp_path / "results").rename("my results")
    command = ("claims", "results=my results", "--config-dir", "my_conf")

    assert repro(capsys, *command, "--check")[0] == 1
    assert repro(capsys, *command)[0] == repro(capsys, *command, "--check")[0] == 0
    page = tmp_path / "my results/claims.md"
    assert "-1.05%" in rows(page, "Mine is worse")[0]
    links = re.findall(r"\]\((.+?)\)", page.read_text())
    assert links and all((page.parent / link).is_file() for link in links)
    assert {path.name for path in tmp_path.iterdir()} == {"my_conf", "my results"}


@pytest.mark.parametrize("word", ["results=missing", "scale=cpu"])
def test_a_wrong_argument_is_named_and_nothing_is_written(checkout, capsys, word):
    status, _, error = repro(capsys, "claims", word)
    assert status == 2 and word.partition("=")[2] in error
    assert list(checkout.rglob("*")) == [checkout / "results"]
