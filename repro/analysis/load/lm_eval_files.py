"""Reads what stock `lm-eval --log_samples` writes: results_DATE.json and samples_TASK_DATE.jsonl."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repro.errors import UserError
from repro.runs.evals import as_score

_RESULTS_FILE = re.compile(r"(?:.*_(\d{4}-\d\d-\d\dT[\d.-]+)|results.*)\.json")
TRANSLATION = re.compile(r"(mgsm_(?:direct|native_cot|en_cot)|global_mmlu(?:_full)?)_(?:[a-z]{2}|fil)")


class NotANumber(Exception):
    """The model gave NaN, so the task has failed whatever score lm-eval made of it."""


@dataclass(frozen=True)
class Subtask:
    """One samples file."""

    name: str
    task: str
    """What it is a part of: a subject counts toward its group, and a language toward its benchmark."""
    results_file: Path
    results: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        return self.results.get("configs", {}).get(self.name, {})

    @property
    def filters(self) -> list[str]:
        """In the order in which lm-eval applies them."""
        defined = [each["name"] for each in self.config.get("filter_list") or ()]
        scored = (key.partition(",")[2] for key in _scored(self.results, self.name))
        return list(dict.fromkeys([*defined, *scored]))

    @property
    def reported(self) -> dict[str, Any]:
        """lm-eval's own scores, by `METRIC,FILTER`."""
        keys = sorted(
            _scored(self.results, self.name), key=lambda key: self.filters.index(key.partition(",")[2])
        )
        return {key: as_number(self.results["results"][self.name][key]) for key in keys}


def results_files(path: Path) -> list[Path]:
    """Oldest first. lm-eval puts them in a subfolder of --output_path that is named after the model."""
    found = [path] if path.is_file() else [*path.glob("*.json"), *path.glob("*/*.json")]
    return sorted((file for file in found if _RESULTS_FILE.fullmatch(file.name)), key=_date)


@contextlib.contextmanager
def as_written(where: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{where} is not in the format of lm-eval 0.4.5 or later: {fault}. "
            "Run `lm-eval --log_samples` again."
        ) from None


def _date(file: Path) -> str:
    match = _RESULTS_FILE.fullmatch(file.name)
    return (match and match[1]) or ""


def subtasks_of(file: Path) -> Iterator[Subtask]:
    try:
        results = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not JSON: {error}. Run lm-eval again.") from None
    groups = {name: members for name, members in results.get("group_subtasks", {}).items() if members}
    if not results["results"]:
        raise UserError(f"{file} has no results. Run lm-eval again.")
    for group, members in groups.items():
        for member in (each for each in members if each not in results["results"] and each not in groups):
            raise UserError(f"{file} has no result for '{member}', a part of '{group}'. Run lm-eval again.")
    for name in results["results"]:
        if name not in groups:
            yield Subtask(name, _task_of(name, groups, results), file, results)


def _task_of(name: str, groups: Mapping[str, list[str]], results: Mapping[str, Any]) -> str:
    """The outermost group to which lm-eval itself gives a score. Other groups only list unrelated tasks."""
    task = member = name
    for _ in groups:
        member = next((group for group, members in groups.items() if member in members), member)
        if _scored(results, member):
            task = member
    translation = TRANSLATION.fullmatch(task)
    return translation[1] if translation else task


def _scored(results: Mapping[str, Any], name: str) -> list[str]:
    """Its `METRIC,FILTER` keys, in lm-eval's order."""
    return [key for key in results["results"].get(name, {}) if "," in key and "_stderr," not in key]


def as_number(value: Any) -> Any:
    """lm-eval writes log-probabilities, and numpy's booleans and 32-bit floats, as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value == "True" if value in ("True", "False") else value)
    return value


def _has_nan(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_nan, value))
    return isinstance(number := as_number(value), float) and math.isnan(number)


def sample_lines(part: Subtask) -> Iterator[tuple[str, Any]]:
    """Each sample, and its place for a message."""
    path = samples_file(part)
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            place = f"{path}, line {number},"
            try:
                if line.strip():
                    yield place, json.loads(line)
            except ValueError:
                raise UserError(f"{place} is not JSON. Copy it again, or rerun lm-eval.") from None


def scored_rows(part: Subtask, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The samples that went through the metric's filter. The file has each document once for each filter."""
    metric, _, wanted = key.partition(",")
    filters = part.filters
    turns: Counter[tuple[Any, str]] = Counter()
    logged = set()
    for place, row in sample_lines(part):
        with as_written(place):
            document = row["doc_id"], row["doc_hash"]
            # 0.4.5 does not name the filter, but logs a document under each in their order.
            used = row.get("filter", filters[turns[document] % len(filters)])
            turns[document] += 1
            if used != wanted or document in logged:  # a line logged twice is no more evidence
                continue
            logged.add(document)
            is_text = part.config.get("output_type") == "generate_until"
            if _has_nan(row.get(metric)) or (not is_text and _has_nan(row.get("filtered_resps"))):
                raise NotANumber(f"the score or a log-probability is NaN in {place.rstrip(',')}")
            if metric not in row:  # a task may leave a document out of a metric, and so out of its mean
                continue
            if as_score(as_number(row[metric])) is None or not isinstance(row["doc_hash"], str):
                raise UserError(
                    f"{place} needs a doc_hash and a score from 0 to 1 for '{metric}', and has "
                    f"{row['doc_hash']!r} and {row[metric]!r}. Rerun lm-eval, or choose another --metric."
                )
        yield place, row


def samples_file(part: Subtask) -> Path:
    folder, date = part.results_file.parent, _date(part.results_file)
    name = re.compile(
        rf"samples_{re.escape(part.name)}" + (f"_{re.escape(date)}" if date else r"(_\d{4}-[\dT.-]+)?")
    )
    found = [file for file in folder.glob("samples_*.jsonl") if name.fullmatch(file.stem)]
    if not found:
        raise UserError(
            f"{folder} has no samples_{part.name}_{date or 'DATE'}.jsonl. "
            "A comparison needs the score of each item, so run lm-eval with --log_samples."
        )
    return max(found)
