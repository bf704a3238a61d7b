"""Compact results: what is kept of a run once its checkpoints are gone.

A result is found by what was trained, never by its file's name. So one run serves every study that has it as
an arm, and a run that was started by hand counts like any other.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from repro.config.compose import given
from repro.config.schema import Config
from repro.errors import UserError
from repro.files import first_free, write_atomically
from repro.parsing import Frozen, parse
from repro.runs.sealed import digest, unseal
from repro.studies.lineage import Lineage

FORMAT_VERSION = 1
_CHECKSUMS = "checksums.json"
"""In a folder of results: by relative path, the checksums of those that do not carry their own."""
_REMEDY = "Restore it, or delete it to train it again."


class LossCurve(Frozen):
    steps: tuple[int, ...] = ()
    loss: tuple[float | None, ...] = ()
    """None where it was not finite."""

    @model_validator(mode="after")
    def _check_lengths(self) -> "LossCurve":
        if len(self.steps) != len(self.loss):
            raise ValueError("'steps' and 'loss' must be of one length")
        if any(first >= second for first, second in itertools.pairwise(self.steps)):
            raise ValueError("'steps' must rise")
        return self

    def points(self) -> dict[int, float | None]:
        return dict(zip(self.steps, self.loss, strict=True))


class Accuracy(Frozen):
    """In points."""

    score: float
    chance: float
    above_chance: bool
    protocol: str
    """A digest of the items and settings. Two scores are compared only if they share it."""
    asked: str = ""
    """A digest of the settings with which a study asked for it. Empty if the run was packed by hand."""


class Result(Frozen):
    format: int = FORMAT_VERSION
    status: Literal["finished", "stopped", "diverged"]
    cause: str = ""
    step: int
    tokens: int
    """Its trunk's included."""
    setting: str
    commits: tuple[str, ...]
    hardware: str
    packages: dict[str, str]
    kernels: dict[str, str]
    data_fingerprint: str
    lineage: Lineage
    training: LossCurve
    """The mean over each hundredth of the schedule, under the step that ends it."""
    validation: LossCurve
    validation_bf16: LossCurve
    accuracy: dict[int, dict[str, Accuracy]] = Field(default_factory=dict)
    """By step, then task."""
    failed: dict[int, tuple[str, ...]] = Field(default_factory=dict)
    """By step, the tasks whose evaluation failed."""

    @property
    def config(self) -> Config:
        return self.lineage.config

    @property
    def key(self) -> tuple[str, int, str]:
        return self.lineage.arm_key, self.config.seed, self.setting

    def diverged_by(self, step: int) -> bool:
        return self.status == "diverged" and self.step <= step

    def validated_in_bf16(self) -> "Result":
        return self.replace(validation=self.validation_bf16)

    def continues(self, earlier: "Result") -> bool:
        """Whether it is that run, or that run taken further."""
        # An unfinished run's last point may stand for part of a hundredth.
        whole = dict(list(earlier.training.points().items())[: -1 if self.step > earlier.step else None])
        is_alike = self.data_fingerprint == earlier.data_fingerprint
        return is_alike and whole.items() <= self.training.points().items()

    def rescores(self, earlier: "Result") -> bool:
        """Whether it has another score for a task and step that `earlier` has scored."""
        return any(
            (ours.score, ours.protocol) != (theirs.score, theirs.protocol)
            for step, scores in earlier.accuracy.items()
            for task, theirs in scores.items()
            if (ours := self.accuracy.get(step, {}).get(task))
        )

    def with_scores(self, *results: "Result") -> "Result":
        """With the scores of all these. Where they overlap, the last one's count."""
        accuracy: dict[int, dict[str, Accuracy]] = {}
        failed: dict[int, set[str]] = {}
        for result in results:
            for step, scores in result.accuracy.items():
                accuracy[step] = accuracy.get(step, {}) | scores
            for step, tasks in result.failed.items():
                failed[step] = {*failed.get(step, ()), *tasks}
        left = {step: tuple(sorted(tasks - set(accuracy.get(step, ())))) for step, tasks in failed.items()}
        return self.replace(accuracy=accuracy, failed={step: tasks for step, tasks in left.items() if tasks})

    def scored_on(self, tasks: Set[str], steps: Set[int]) -> "Result":
        """With no other scores than these. At a step that was tried, a task without a score has failed."""
        accuracy = {
            step: {task: score for task, score in scores.items() if task in tasks}
            for step, scores in self.accuracy.items()
            if step in steps and tasks & scores.keys()
        }
        tried = [*accuracy, *(step for step in steps if tasks & set(self.failed.get(step, ())))]
        failed = dict.fromkeys(tried, tuple(tasks))
        return self.with_scores(self.replace(accuracy=accuracy, failed=failed))


class Results:
    """A folder of results."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"results={folder} is a file. Choose a folder.")
        self.folder = folder
        self._stored: dict[tuple[str, int, str], tuple[Path, Result]] = {}
        list_file = folder / _CHECKSUMS
        listed = unseal(list_file, "Restore it, or delete it.")[0] if list_file.exists() else {}
        for path in sorted(folder.glob("*/*_seed*.json")):
            if path.name.startswith("."):  # as macOS leaves beside each file on a foreign disk
                continue
            result = _read(path, listed.get(path.relative_to(folder).as_posix()), list_file)
            if other := self._stored.get(result.key):
                raise UserError(f"{other[0]} and {path} are the same arm and seed. Remove one.")
            self._stored[result.key] = path, result

    def all(self) -> list[Result]:
        return [result for _, result in self._stored.values()]

    def get(self, lineage: Lineage, seed: int, setting: str) -> Result | None:
        """A branch whose trunk diverged before the branch point has diverged with it."""
        if stored := self._stored.get((lineage.arm_key, seed, setting)):
            return stored[1]
        trunk = self.get(lineage.trunk, seed, setting) if lineage.trunk else None
        return trunk if trunk and trunk.diverged_by(lineage.branch_step) else None

    def settings(self, lineages: Iterable[Lineage]) -> list[str]:
        """Those under which any of these arms has been run."""
        arms = {lineage.arm_key for lineage in lineages}
        return sorted({setting for arm, _, setting in self._stored if arm in arms})

    def path_of(self, lineage: Lineage, setting: str) -> Path:
        stored = self._stored.get((lineage.arm_key, lineage.config.seed, setting))
        return stored[0] if stored else self.folder / f"{lineage.file_stem(setting)}.json"

    def add(self, result: Result, *, replace: bool = False) -> Path:
        """Nothing is lost. A result of the same run keeps its scores, and gains those that it lacks.

        With `replace`, the new scores win. A result that is superseded moves to NAME.json.old1.
        """
        path = self.path_of(result.lineage, result.setting)
        if stored := self._stored.get(result.key):
            earlier = stored[1]
            if is_same := result.continues(earlier):
                result = result.with_scores(*((earlier, result) if replace else (result, earlier)))
            if not is_same or result.rescores(earlier):
                write_atomically(aside(path), path.read_bytes())
        data = result.plain()
        # One line a key: short files, whose differences can still be read.
        lines = (
            f'"{key}": {json.dumps(value, separators=(",", ":"))}'
            for key, value in (*data.items(), ("checksum", digest(data)))
        )
        write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")
        self._stored[result.key] = path, result
        return path


def results_folder(words: Sequence[str]) -> Path:
    return Path(given(words, "results") or "results").expanduser()


def aside(path: Path) -> Path:
    """A free name, NAME.old1 or the next, for what must make way and is never overwritten."""
    return first_free(path.parent, f"{path.name}.old")


def _read(path: Path, listed: str | None, list_file: Path) -> Result:
    data, own = unseal(path, _REMEDY)
    version = data.get("format")
    if not own and listed not in (None, digest(data)):
        raise _damaged(path, f"it does not match its checksum in {list_file}")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has result format {version}, and this version reads format {FORMAT_VERSION}. "
            "Upgrade nvfp4-repro."
        )
    try:
        result = parse(Result, data)
        fault = None if own or listed else _contradiction(result, path.stem)
    except UserError as error:
        fault = str(error)
    if fault or version != FORMAT_VERSION:
        raise _damaged(path, fault or "it names no format")
    return result


def _contradiction(result: Result, name: str) -> str | None:
    """What can be told of a result that has no checksum."""
    config = result.config
    if result.status == "finished" and {result.step, *result.training.steps[-1:]} != {config.train.steps}:
        return f"it says that it finished, but it does not end at step {config.train.steps}"
    if not result.lineage.trunk and result.tokens != result.step * config.tokens_per_step:
        return "its tokens do not fit its steps"
    ending = re.search(r"_[0-9a-f]{6}_seed\d+$", name)
    if ending and not result.lineage.file_stem(result.setting).name.endswith(ending[0]):
        return "its name was made from another config or seed than it holds"
    return None


def _damaged(path: Path, fault: str) -> UserError:
    return UserError(f"cannot read {path}, which is damaged: {fault.rstrip('.')}. {_REMEDY}")
