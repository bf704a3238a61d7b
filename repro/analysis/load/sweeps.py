"""Scores that belong to no run: of one model, or of a folder of checkpoints as a series."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from repro.analysis.load.lm_eval_files import results_files
from repro.analysis.load.lm_eval_output import read_lm_eval_output
from repro.analysis.load.subjects import Subject
from repro.runs.evals import failed_tasks, read_results, result_file

_STEP = re.compile(r"(?:checkpoint|ckpt|step|iter(?:ation)?)[-_=]?(\d+)(?![\da-z])", re.I)


def step_in(name: str) -> int | None:
    """Of a checkpoint, from a name such as `checkpoint-2000` or `fp8__iter_0002000`."""
    return next((int(step) for step in reversed(_STEP.findall(name))), None)


def read_scores(path: Path, metrics: Mapping[str, str]) -> Subject | None:
    if not _holds_results(path) and (checkpoints := _checkpoints(path)):
        return _series(path, {step: _of_one_model(place, metrics) for step, place in checkpoints.items()})
    return _of_one_model(path, metrics) if _holds_scores(path) else None


def _of_one_model(path: Path, metrics: Mapping[str, str]) -> Subject:
    if _holds_results(path):
        return Subject.of_results(path, read_results(path))
    return read_lm_eval_output(path, metrics)


def _holds_results(folder: Path) -> bool:
    return any(folder.glob(result_file(folder, "[!.]*").name)) or bool(failed_tasks(folder))


def _holds_scores(folder: Path) -> bool:
    return _holds_results(folder) or bool(results_files(folder))


def _checkpoints(path: Path) -> dict[int, Path]:
    """The subfolders with scores, if their names differ in nothing but a step."""
    inside = sorted(path.glob("[!.]*/"))
    folders = [each for each in inside if _holds_scores(each) or any(map(_holds_results, each.glob("*/")))]
    if len(folders) == 1 and not _holds_results(folders[0]):
        return {}  # lm-eval's own subfolder for one model
    steps = {step: folder for folder in folders if (step := step_in(folder.name)) is not None}
    # OLMo's names also count tokens, as in step2000-tokens8B.
    stems = {re.sub(r"tokens\d+[a-z]?", "", _STEP.sub("", each.name), flags=re.I) for each in folders}
    is_series = len(steps) == len(folders) and len(stems) == 1 and all(map(_holds_scores, folders))
    return dict(sorted(steps.items())) if is_series else {}


def _series(path: Path, checkpoints: Mapping[int, Subject]) -> Subject:
    parts = {step: at_step(subject, step) for step, subject in checkpoints.items()}
    newest = parts[max(parts)]
    return dataclasses.replace(
        newest,
        path=path,
        results={step: part.results[step] for step, part in parts.items() if part.results[step]},
        notes=tuple(note for part in parts.values() for note in part.notes),
        unscored={step: part.unscored[step] for step, part in parts.items()},
        failed={step: part.failed[step] for step, part in parts.items()},
    )


def at_step(subject: Subject, step: int) -> Subject:
    """One model's scores, as those of a checkpoint."""
    (results,), (unscored,), (failed,) = (
        subject.results.values(),
        subject.unscored.values(),
        subject.failed.values(),
    )
    return dataclasses.replace(
        subject, results={step: results}, unscored={step: unscored}, failed={step: failed}, is_series=True
    )
