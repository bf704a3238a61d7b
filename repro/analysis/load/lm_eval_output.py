"""Turns stock lm-eval's output into scores: one metric for each task, with its parts folded together."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from repro.analysis.load.choices import Key, Reply
from repro.analysis.load.lm_eval_files import (
    TRANSLATION,
    NotANumber,
    Subtask,
    as_number,
    as_written,
    results_files,
    sample_lines,
    samples_file,
    scored_rows,
    subtasks_of,
)
from repro.analysis.load.lm_eval_options import command_options, model_facts
from repro.analysis.load.subjects import Subject
from repro.analysis.paper import paper_task
from repro.errors import UserError, suggest
from repro.runs.evals import Item, TaskResult, as_score
from repro.runs.sealed import digest

_UNPARSED = "[invalid]"  # what lm-eval's filters return when they find no answer
_MEAN_TOLERANCE = 1e-6


def read_lm_eval_output(path: Path, metrics: Mapping[str, str]) -> Subject:
    """`metrics` chooses `METRIC` or `METRIC,FILTER` by task, and under "" for every task that has it."""
    files = results_files(path)
    if len(folders := sorted({str(file.parent) for file in files})) > 1:
        raise UserError(f"{path} holds the output of several models. Give one of: {', '.join(folders)}.")
    with as_written(path):
        return _read(path, files, metrics)


def _read(path: Path, files: list[Path], metrics: Mapping[str, str]) -> Subject:
    found: list[Subtask] = []
    for file in files:
        with as_written(file):
            found += subtasks_of(file)
    newest = {subtask.name: subtask for subtask in found}
    models = {subtask.results.get("model_name"): subtask.results_file for subtask in newest.values()}
    if len(models) > 1:  # with --output_path NAME.json, models get no folders of their own
        listed = ", ".join(map(str, models.values()))
        raise UserError(f"{path} holds the output of several models. Give one of: {listed}.")
    notes = (
        [f"{path} has several results for a task, so the newest were used."]
        if len(found) > len(newest)
        else []
    )
    tasks: dict[str, list[Subtask]] = {}
    for name in sorted(newest):
        tasks.setdefault(newest[name].task, []).append(newest[name])
    results: dict[str, TaskResult] = {}
    settings: dict[str, Any] = {}
    replies: dict[str, dict[Key, Reply | None]] = {}
    unscored, failed = [], {}
    for name, parts in tasks.items():
        try:
            with as_written(parts[0].results_file):
                if metric := _choose_metric(name, parts, metrics):
                    results[name], settings[name], replies[name] = _fold(name, parts, metric, notes)
                else:
                    unscored.append(name)
        except NotANumber as error:
            failed[name] = str(error)
    if metrics.get("") and not failed and not any(_is(each.metric, metrics[""]) for each in results.values()):
        raise UserError(f"no task in {path} has the metric '{metrics['']}'. Write METRIC or METRIC,FILTER.")
    subject = Subject.of_results(
        path, results, {"lm_eval": command_options(found[-1].results), **settings}, tuple(notes), replies
    )
    return dataclasses.replace(subject, unscored={0: unscored}, failed={0: failed})


def _accuracies(part: Subtask) -> list[str]:
    """The metrics that are means of scores from 0 to 1, which rules out perplexity, BLEU and the like."""
    aggregations = {
        str(each["metric"]): each.get("aggregation") for each in part.config.get("metric_list", [])
    }
    higher_is_better = part.results.get("higher_is_better", {}).get(part.name, {})

    def fits(key: str, value: Any) -> bool:
        metric = key.partition(",")[0]
        if higher_is_better.get(metric) is False or as_score(value) is None:
            return False
        if aggregations.get(metric):
            return aggregations[metric] in ("mean", "nanmean")
        # The metric's own aggregation applies. One that is no mean, such as F1's, logs a pair per item.
        return not any(isinstance(row.get(metric), list | dict) for _, row in islice(sample_lines(part), 1))

    return [key for key, value in part.reported.items() if fits(key, value)]


def _is(key: str, wanted: str) -> bool:
    return wanted in (key, key.partition(",")[0])


def _choose_metric(name: str, parts: list[Subtask], metrics: Mapping[str, str]) -> str | None:
    for part in parts:  # first, or another metric would take the place of one that is NaN
        for key, value in part.reported.items():
            # Tools such as jq write NaN as null.
            is_broken = value is None or (isinstance(value, float) and not math.isfinite(value))
            if is_broken and (name not in metrics or _is(key, metrics[name])):
                raise NotANumber(f"'{key}' of '{part.name}' is {json.dumps(value)} in {part.results_file}")
    each = [_accuracies(part) for part in parts]
    shared = [key for key in each[0] if all(key in keys for keys in each)]
    if name in metrics and not any(_is(key, metrics[name]) for key in shared):
        raise UserError(f"'{name}' has no metric '{metrics[name]}'. {suggest(metrics[name], shared)}")
    paper = paper_task(name)
    wishes = (metrics.get(name), metrics.get(""), paper and paper.metric)
    return next(
        (key for wish in wishes if wish for key in shared if _is(key, wish)), shared[0] if shared else None
    )


def _fold(
    name: str, parts: list[Subtask], metric: str, notes: list[str]
) -> tuple[TaskResult, dict[str, Any], dict[Key, Reply | None]]:
    """One result from a task's parts, its settings that may differ between two results, and its replies."""
    items, prompts, answers, replies = [], [], [], {}
    for part in parts:
        seen: Counter[str] = Counter()
        for place, row in scored_rows(part, metric):
            with as_written(place):
                seen[row["doc_hash"]] += 1
                items.append(item := _item(part, row, metric, seen[row["doc_hash"]]))
                marks = {"acc": as_number(row["acc"])} if "acc" in row else {}
                reply = Reply.of(item.chance, row.get("filtered_resps", ()), marks, row.get("target"))
                replies[item.doc_hash, item.question] = reply
                prompts.append(f"{row.get('prompt_hash')}{row.get('target_hash')}")
                answers.append(digest([row["doc_hash"], row.get("resps"), row.get("filtered_resps")]))
        _check_samples(part, metric, [item.score for item in items[len(items) - seen.total() :]], notes)
    first, paper = parts[0], paper_task(name)
    versions = {part.name: str(part.results["versions"].get(part.name)) for part in parts}
    shots = {part.name: part.results["n-shot"].get(part.name) or 0 for part in parts}
    result = TaskResult(
        task=name,
        category=paper.category if paper else "",
        metric=metric,
        version=", ".join(sorted(set(versions.values()))),
        shots=max(shots.values()),
        settings={
            f"{kind} of {part}": value
            for kind, values in (("version", versions), ("shots", shots))
            if len(set(values.values())) > 1
            for part, value in values.items()
        },
        provenance={
            "harness": f"stock lm-eval {first.results.get('lm_eval_version', '')}".strip(),
            "answers": digest(sorted(answers)),
            **model_facts(first.results),
        },
        items=tuple(items),
    )
    settings = {key: first.config.get(key) for key in ("generation_kwargs", "repeats", "target_delimiter")}
    return result, settings | {"prompts": digest(sorted(prompts))}, replies


def _check_samples(part: Subtask, key: str, scores: list[float], notes: list[str]) -> None:
    """The samples must give the score that lm-eval reported."""
    if not scores or abs(fmean(scores) - part.reported[key]) > _MEAN_TOLERANCE:
        found = f"{len(scores)} items with a mean of {fmean(scores):.6f}" if scores else "no items"
        raise UserError(
            f"{samples_file(part)} has {found} for '{key}', but {part.results_file} reports "
            f"{part.reported[key]:.6f}. One file is incomplete. Copy both again, or rerun lm-eval."
        )
    expected = part.results.get("n-samples", {}).get(part.name, {}).get("effective")
    if expected not in (None, len(scores)):  # no fault in itself: with --samples, lm-eval may count them all
        notes.append(
            f"{part.results_file} counts {expected} items of '{part.name}', but {samples_file(part)} scores "
            f"{len(scores)}."
        )


def _item(part: Subtask, row: dict[str, Any], key: str, occurrence: int) -> Item:
    doc = row.get("doc") or {}
    question = f"{part.name} {row['doc_hash']} {occurrence}"  # lm-eval counts a repeated document again
    if TRANSLATION.match(part.name):
        question = str(doc.get("sample_id", row["doc_id"]))
    answers = [
        answer
        for each in row.get("filtered_resps", [])
        for answer in (each if isinstance(each, list) else [each])
    ]
    options = _options(part, row, doc)
    return Item(
        doc_hash=row["doc_hash"],
        question=question,
        score=as_score(as_number(row[key.partition(",")[0]])) or 0.0,
        chance=1 / options if options > 1 else 0.0,
        unparsed=answers.count(_UNPARSED) / len(answers) if answers else 0.0,
    )


def _options(part: Subtask, row: dict[str, Any], doc: dict[str, Any]) -> int:
    """How many answers the item offers, or 0 for free text."""
    if part.config.get("output_type", "multiple_choice") == "multiple_choice":
        # One request per option, and with mutual information a second one.
        return len(row.get("filtered_resps", ())) // (2 if "acc_mutual_info" in row else 1)
    options = doc.get("options") or doc.get("choices")
    options = options.get("text") if isinstance(options, dict) else options
    return len(options) if isinstance(options, list) else 0
