import json
from statistics import fmean

import pytest
import yaml

from repro.errors import UserError
from repro.runs.evals import failure_file, step_dir
from repro.runs.records import Attempt, Parent, PrecisionRecord
from repro.studies.pack import pack
from repro.studies.stored import Results
from tests.analysis.builders import add_result, make_config, make_run, repro, true_loss

PRIVATE = "alices_secret"


def ended_run(path, *, steps=100, done=None, status=None, parent=None, attempts=(), **changes):
    last = Attempt(
        started=0, first_step=0, last_step=done or steps, hosts=(PRIVATE,), job=PRIVATE, commit="abc"
    )
    manifest = {"attempts": (*attempts, last), "parent": parent} | ({"status": status} if status else {})
    run = make_run(path, steps=steps, done=done, manifest=manifest, **changes)
    mix = {"name": "mine", "tokenizer": f"/home/{PRIVATE}", "sources": {"a": {"files": f"/home/{PRIVATE}/a"}}}
    run.mix_file.write_text(yaml.safe_dump(mix))
    return run


def test_a_result_holds_no_path_host_or_account(tmp_path, capsys):
    private = {
        "run_dir": f"/home/{PRIVATE}/run",
        "data": {"mix": f"/home/{PRIVATE}/mine.yaml", "root": f"/scratch/{PRIVATE}"},
        "hooks": {"on_finish": f"mail {PRIVATE}"},
        "wandb": {"project": PRIVATE, "entity": PRIVATE},
        "cluster": {"name": PRIVATE},
    }
    trunk = ended_run(tmp_path / PRIVATE / "trunk", **private)
    parent = Parent(path=str(trunk.path), step=50, tokens=50 * 2048, changes={"precision": ("nvfp4", "fp8")})
    fork = ended_run(
        tmp_path / PRIVATE / "fork", precision="fp8", parent=parent, **private, **{"from": parent.path}
    )
    add_result(fork, 100, "task", [1] * 30 + [0] * 10, provenance={"data": f"/home/{PRIVATE}"})

    status, out, _ = repro(capsys, "pack", trunk.path, fork.path, f"results={tmp_path}/my results")
    files = sorted((tmp_path / "my results").rglob("*.json"))
    assert (status, sorted(out.splitlines())) == (0, list(map(str, files)))
    assert not any(
        PRIVATE in f"{file}{file.read_text()}" or str(tmp_path) in file.read_text() for file in files
    )
    packed = next(each for each in Results(tmp_path / "my results").all() if each.lineage.trunk)
    assert packed.lineage.trunk.arm_key == pack(trunk).lineage.arm_key != packed.lineage.arm_key
    assert (packed.lineage.branch_step, packed.tokens, packed.commits) == (50, 100 * 2048, ("abc",))
    score = packed.accuracy[100]["task"]
    assert (score.score, score.chance, score.above_chance) == (75, 25, True)


def test_a_run_that_has_stored_a_secret_is_not_packed(tmp_path, monkeypatch):
    run = ended_run(tmp_path, name="sent with 0123456789")
    monkeypatch.setenv("MY_TOKEN", "0123456789")
    with pytest.raises(UserError, match="holds a secret"):
        pack(run)


def test_training_loss_is_kept_as_the_mean_of_each_hundredth(tmp_path):
    result = pack(ended_run(tmp_path, steps=1000, done=995, status="diverged", losses={995: None}))
    points = result.training.points()
    assert len(points) == 100
    assert points[20] == pytest.approx(fmean(map(true_loss, range(11, 21))), abs=1e-6)
    assert (result.status, points[995]) == ("diverged", None)


def test_an_arm_is_known_by_what_it_trains(tmp_path):
    def key(folder, **changes):
        return pack(ended_run(tmp_path / folder, **changes)).lineage.arm_key

    plain = key("plain")
    assert (
        key("same", seed=3, name="renamed", train={"log_every": 7}, bf16_blocks={"fp8": {"last": 2}}) == plain
    )
    assert key("placed", bf16_blocks={"fp4": {"last": 2}}) != plain
    assert key("faster", optimizer={"lr": 0.1}) != plain
    assert key("pretrained", parent=Parent(path="a/model", step=0)) != plain


def test_a_run_that_changed_its_layout_says_so(tmp_path):
    first = Attempt(started=0, first_step=0, world_size=4, execution={"parallel.tensor": 2})
    setting = pack(ended_run(tmp_path, attempts=[first])).setting
    assert setting == "emulated, 4 ranks, tensor 2, microbatch 8; then emulated, 1 rank, microbatch 8"


def test_another_runs_result_is_replaced_only_on_request(tmp_path, capsys):
    results = f"results={tmp_path}/results"
    half, whole = ended_run(tmp_path / "half", done=50), ended_run(tmp_path / "whole")
    other = ended_run(tmp_path / "other", factor=1.01)
    assert [repro(capsys, "pack", run.path, results)[0] for run in (half, whole, whole)] == [0, 0, 0]
    for run in (half, other):
        status, _, error = repro(capsys, "pack", run.path, results)
        assert (status, "--replace" in error) == (2, True)
    assert Results(tmp_path / "results").all() == [pack(whole)]
    assert repro(capsys, "pack", other.path, results, "--replace")[0] == 0
    assert Results(tmp_path / "results").all() == [pack(other)]


def test_packing_adds_scores_and_replaces_one_only_on_request(tmp_path, capsys):
    def packed(name, task, answers, *more):
        run = ended_run(tmp_path / name)
        add_result(run, 100, task, answers)
        status = repro(capsys, "pack", run.path, f"results={tmp_path}/results", *more)[0]
        (result,) = Results(tmp_path / "results").all()
        return status, {task: each.score for task, each in result.accuracy[100].items()}

    assert packed("first", "a", [1, 0]) == (0, {"a": 50})
    assert packed("second", "b", [1, 1]) == (0, {"a": 50, "b": 100})
    assert packed("third", "a", [0, 0]) == (2, {"a": 50, "b": 100})
    assert packed("fourth", "a", [0, 0], "--replace") == (0, {"a": 0, "b": 100})


def test_a_failed_task_is_kept(tmp_path):
    run = ended_run(tmp_path / "run")
    add_result(run, 100, "good", [1, 0])
    for step in (50, 100):
        step_dir(run, step).mkdir(exist_ok=True)
        failure_file(step_dir(run, step), "bad").write_text("a traceback")
    Results(tmp_path / "results").add(pack(run))
    assert Results(tmp_path / "results").all()[0].failed == {50: ("bad",), 100: ("bad",)}


def test_files_that_tell_of_different_runs_are_named(tmp_path):
    cut, longer, unfaithful, other, shorter = (ended_run(tmp_path / name) for name in "abcde")
    cut.metrics_file.write_text("".join(cut.metrics_file.read_text().splitlines(keepends=True)[:-3]))
    longer.write_config(make_config(steps=200))
    shorter.write_config(make_config(steps=50))
    stage = unfaithful.precision().stages[0].model_copy(update={"audit": "failed"})
    unfaithful.write_precision(PrecisionRecord(stages=(stage,)))
    fork = ended_run(tmp_path / "fork", seed=1, parent=Parent(path=str(other.path), step=50))
    for run, words in (
        (cut, "a/metrics.jsonl"),
        (longer, "b/config.yaml"),
        (shorter, "e/config.yaml"),
        (unfaithful, "c/precision.json"),
        (fork, "holds another one"),
    ):
        with pytest.raises(UserError, match=words):
            pack(run)


def test_what_cannot_be_packed_or_read_is_refused(tmp_path, capsys):
    results = f"results={tmp_path}/results"
    good = ended_run(tmp_path / "good")
    running = ended_run(tmp_path / "running", status="running")
    orphan = ended_run(tmp_path / "orphan", parent=Parent(path=str(tmp_path / "gone"), step=50))
    for path, words in (
        (running.path, "is running"),
        (orphan.path, "no longer there"),
        (tmp_path, "not a run"),
    ):
        status, _, error = repro(capsys, "pack", good.path, path, results)
        assert (status, words in error, (tmp_path / "results").exists()) == (2, True, False)

    file = Results(tmp_path / "results").add(pack(good))
    for content, words in ((json.dumps({"format": 2}), "Upgrade"), ("{", "is damaged")):
        file.write_text(content)
        status, _, error = repro(capsys, "pack", good.path, results)
        assert (status, words in error) == (2, True)
