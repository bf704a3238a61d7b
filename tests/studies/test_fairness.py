"""Verdicts and findings that rest on more than a claim's own two curves, with made-up training."""

import pytest
import yaml

from repro.studies.definition import load_registration, load_scale, load_study
from repro.studies.design import compose_designs, registered_designs
from repro.studies.publishing import publish
from repro.studies.stored import Results
from tests.analysis.builders import repro
from tests.studies.made_up import SCALE, STUDY, made_up, write_conf


def study(arm, precision, **claim):
    arms = {"nvfp4": {"label": "NVFP4", "precision": "nvfp4"}, arm: {"label": arm, "precision": precision}}
    claims = [{"says": f"About {arm}", "paper": "-", "arm": arm} | claim]
    return STUDY | {"seeds": 3, "baseline": "nvfp4", "arms": arms, "claims": claims}


WHOLE = study("without", "nvfp4_no_rht", test="worse")
DETAIL = study("small", "nvfp4_rht4", test="within", margin=0.3, technique={"study": "whole", "claim": 1})
REGISTRATION = {
    "scale": "tiny",
    "first_seed": 1000,
    "studies": {"detail": {"seeds": 3}, "whole": {"seeds": 4}},
}


@pytest.fixture
def conf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    conf = write_conf(tmp_path / "conf", SCALE, whole=WHOLE, detail=DETAIL)
    (conf / "registration").mkdir()
    (conf / "registration/mine.yaml").write_text(yaml.safe_dump(REGISTRATION))
    own = {"scale": ["tiny"], "registration": ["mine"]}
    monkeypatch.setattr(publish, "choices", lambda group, _: own[group])
    monkeypatch.setattr(publish, "study_names", lambda _: ["whole", "detail"])
    monkeypatch.setattr("repro.studies.command.draw", lambda figure: figure.digest)
    monkeypatch.setattr("repro.studies.command.check_reuse", lambda *_, **__: None)
    return conf


def store(conf, *, fresh=False, in_bf16=None, **behind):
    """Each arm ends so many percent behind NVFP4, and by `in_bf16` if it is validated in BF16."""
    if fresh:
        designs = registered_designs(load_registration("mine", [conf]), config_dirs=[conf])
    else:
        studies = [load_study(name, [conf]) for name in ("whole", "detail")]
        designs = compose_designs(studies, load_scale("tiny", [conf]), config_dirs=[conf])
    stored = Results(conf.parent / "results")
    for design in designs:
        for seed in design.seeds or range(3):
            for arm in design.arms.keys() & {"nvfp4", *behind}:
                gaps = (
                    (0, 0) if arm == "nvfp4" else (behind[arm], behind[arm] if in_bf16 is None else in_bf16)
                )
                first, second = (
                    made_up(
                        2 + (gap + bool(gap) * (seed % 10 - 1) / 50) / 50,
                        lineage=design.arms[arm],
                        seed=seed,
                    )
                    for gap in gaps
                )
                stored.add(first.replace(validation_bf16=second.validation))


def shown(conf, capsys, name):
    """The claim's line from the study's command and from the table of claims."""
    out = repro(capsys, "study", name, "scale=tiny", "--collect", "--config-dir", conf)[1]
    page = publish.publication(conf.parent / "results", [conf]).page
    says = load_study(name, [conf]).claims[0].says
    return [next(line for line in text.splitlines() if says in line) for text in (out, page)]


@pytest.mark.parametrize(
    ("behind", "verdict"),
    [
        ({"small": 0.01, "without": 1}, "reproduced at this scale"),
        (
            {"small": 0.01, "without": 0.2},
            "uninformative at this scale (claim 1 of whole shows no such effect",
        ),
        ({"small": 0.01}, "uninformative at this scale (claim 1 of whole has not measured"),
        ({"small": 1, "without": 0.01}, "contradicted at this scale"),
    ],
)
def test_no_difference_counts_only_if_the_whole_technique_makes_one(conf, capsys, behind, verdict):
    store(conf, **behind)
    assert [verdict in line for line in shown(conf, capsys, "detail")] == [True, True]


def test_a_registered_claim_takes_its_technique_from_the_registered_seeds(conf):
    store(conf, small=0.01, without=1)
    store(conf, fresh=True, small=0.01, without=0.01)
    _, detail = publish.publication(conf.parent / "results", [conf]).rows
    assert (detail.registration, detail.finding.verdict) == ("mine", "uninformative at this scale")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"technique": {"study": "whole", "claim": 2}}, "that study has 1 claim"),
        ({"technique": {"study": "hole", "claim": 1}}, "'whole'"),
        ({"metric": "nats"}, "which is not in nats"),
    ],
)
def test_a_technique_that_cannot_serve_is_refused(conf, capsys, change, message):
    write_conf(conf, SCALE, detail=DETAIL | {"claims": [DETAIL["claims"][0] | change]})
    status, _, error = repro(capsys, "study", "detail", "scale=tiny", "--dry-run", "--config-dir", conf)
    assert (status, message in error) == (2, True), error


def test_both_values_show_where_validating_in_bf16_changes_the_verdict(conf, capsys):
    store(conf, without=1, in_bf16=-0.5)
    for line in shown(conf, capsys, "whole"):
        assert "-1.00% (-1.05 to -0.95); validated in BF16: +0.50% (+0.45 to +0.55)" in line
        assert "reproduced at this scale; validated in BF16: contradicted" in line


def test_one_value_shows_where_it_does_not(conf, capsys):
    store(conf, without=1, in_bf16=0.5)
    assert ["BF16" in line for line in shown(conf, capsys, "whole")] == [False, False]


def pick(conf, arm):
    rows = [
        {"label": "Across", "arm": arm, "against": "whole.without"},
        {"label": "Tested", "arm": "whole.without", "against": "whole.nvfp4"},
    ]
    (conf.parent / "results/findings.yaml").write_text(yaml.safe_dump({"baselines": {"theirs": rows}}))


def test_the_main_findings_pair_fresh_seeds_across_studies_and_wait_for_them(conf):
    store(conf, small=5, without=5)
    pick(conf, "detail.small")
    assert "figures/findings.svg" not in publish.publication(conf.parent / "results", [conf]).figures
    store(conf, fresh=True, small=2, without=1, in_bf16=0.5)
    generated = publish.publication(conf.parent / "results", [conf])
    across, tested = generated.figures["figures/findings.svg"].effects
    assert across.values == pytest.approx([100 * (1 - 102 / 101)] * 3, abs=1e-3)
    assert (across.verdict, tested.verdict) == ("not registered", "")
    assert (
        "| Tested | theirs | -1.01% (-1.05 to -0.97) | -0.51% (-0.55 to -0.47) | 4 | yes |" in generated.page
    )


def test_a_finding_with_a_misspelt_arm_is_refused(conf, capsys):
    store(conf, without=1)
    pick(conf, "detail.smal")
    status, _, error = repro(capsys, "claims", "--config-dir", conf)
    assert (status, "Did you mean 'detail.small'" in error) == (2, True), error
