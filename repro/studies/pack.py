"""A run folder becomes a compact result. Only what is named here is kept, so no path, host or account is."""

import bisect
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from repro.analysis.stats import item_interval
from repro.config.environment import without_secrets
from repro.config.schema import Config
from repro.data.mix import load_mix
from repro.errors import UserError
from repro.parsing import parse
from repro.quantities import resolve
from repro.runs.evals import TaskResult, evaluated_steps, failed_steps, failed_tasks, read_results, step_dir
from repro.runs.folder import RunFolder
from repro.runs.metrics import read_metrics
from repro.runs.records import Manifest
from repro.runs.sealed import digest
from repro.start.pretrained import origin_of
from repro.studies.lineage import Lineage, describe_setting, mix_digest
from repro.studies.stored import Accuracy, LossCurve, Result

_PUBLIC = "name seed backend model precision bf16_blocks optimizer train parallel health"
_DIGITS = 6


def pack(run: RunFolder) -> Result:
    manifest, config = run.manifest(), run.config()
    status = manifest.status
    if status != "finished" and status != "stopped" and status != "diverged":
        raise UserError(
            f"{run.path} is {status}, but only a finished, stopped or diverged run can be packed. "
            f"Resume it with `repro train run_dir={run.path}`, or end it with `repro stop {run.path}`."
        )
    step, parent = manifest.last_step, manifest.parent
    training, validation, validation_bf16 = _curves(run, config.train.steps, step)
    first_step, first_tokens = (parent.step, parent.tokens) if parent else (0, 0)
    _check_ending(run, status, step, training)
    return Result(
        status=status,
        cause=manifest.attempts[-1].cause if status == "diverged" else "",
        step=step,
        tokens=first_tokens + (step - first_step) * config.tokens_per_step,
        setting=_setting(config, manifest),
        commits=tuple(dict.fromkeys(attempt.commit for attempt in manifest.attempts if attempt.commit)),
        hardware=manifest.hardware,
        packages=manifest.packages,
        kernels=manifest.kernels,
        data_fingerprint=manifest.data_fingerprint,
        lineage=_lineage(run),
        training=training,
        validation=validation,
        validation_bf16=validation_bf16,
        accuracy={
            at: {task: _accuracy(scores) for task, scores in read_results(step_dir(run, at)).items()}
            for at in evaluated_steps(run)
        },
        failed={at: tuple(failed_tasks(step_dir(run, at))) for at in failed_steps(run)},
    )


def _check_ending(run: RunFolder, status: str, step: int, training: LossCurve) -> None:
    """The manifest, the config, the metrics and the audit must tell of the same run."""
    steps = run.config().train.steps
    if step > steps or (status == "finished" and step != steps):
        raise UserError(
            f"{run.path / 'manifest.json'} says that the run {status} at step {step}, but "
            f"{run.path / 'config.yaml'} gives it {steps} steps. Restore whichever was changed."
        )
    if status == "finished" and training.steps[-1:] != (step,):
        raise UserError(f"{run.metrics_file} ends before step {step}, where the run finished. Restore it.")
    if any(stage.audit == "failed" for stage in run.precision().stages):
        raise UserError(
            f"{run.path / 'precision.json'} shows that the run was not quantized as planned, so it cannot "
            "be packed. Train it again in a new folder."
        )


def _lineage(run: RunFolder) -> Lineage:
    mix, parent, whole = load_mix(run.mix_file), run.manifest().parent, run.config().plain()
    config = parse(Config, {key: whole[key] for key in _PUBLIC.split()} | {"data": {"mix": mix.name}})
    if without_secrets(config.plain()) != config.plain():
        raise UserError(
            f"{run.path / 'config.yaml'} holds a secret, such as a token in a quantizer's text, and a result "
            "is made to be published. Take it out of your files, and train again."
        )
    if not parent or not parent.step:
        origin = origin_of(run.config(), parent)
        return Lineage(config=config, mix=mix_digest(mix), pretrained=parent is not None, origin=origin)
    if not RunFolder(Path(parent.path)).exists():
        raise UserError(
            f"{run.path} is a fork of {parent.path}, which is no longer there, and a result must record "
            "what it branched from. Put that folder back; it needs no checkpoints."
        )
    trunk = RunFolder.open(parent.path)
    if trunk.path.resolve() == run.path.resolve() or not trunk.begat(run.config(), parent):
        raise UserError(
            f"{run.path} is a fork of a run in {parent.path}, but by its config.yaml that folder holds "
            "another one. Put the first one back; it needs no checkpoints."
        )
    return Lineage(config=config, mix=mix_digest(mix), trunk=_lineage(trunk), branch_step=parent.step)


def _setting(config: Config, manifest: Manifest) -> str:
    """A run that changed its backend or layout on the way pairs only with one that did the same."""
    settings = []
    for attempt in manifest.attempts:
        then = config.plain()
        for key, value in attempt.execution.items():
            group, _, name = key.rpartition(".")
            if group in ("", "train", "parallel"):
                (then[group] if group else then)[name] = value
        settings.append(describe_setting(parse(Config, then), attempt.world_size))
    return "; then ".join(dict.fromkeys(settings))


def _curves(run: RunFolder, steps: int, last_step: int) -> tuple[LossCurve, LossCurve, LossCurve]:
    edges = [resolve(hundredth / 100, steps) for hundredth in range(1, 101)]
    training: dict[int, list[float | None]] = defaultdict(list)
    validation, validation_bf16 = {}, {}
    for row in read_metrics(run.metrics_file):
        if "loss" in row:
            edge = edges[bisect.bisect_left(edges, min(row["step"], steps))]
            training[min(edge, last_step)].append(row["loss"])
        if "val_loss" in row:
            validation[row["step"]] = [row["val_loss"]]
            validation_bf16[row["step"]] = [row.get("val_loss_bf16")]
    return _means(training), _means(validation), _means(validation_bf16)


def _means(groups: dict[int, list[float | None]]) -> LossCurve:
    def mean(values: list[float | None]) -> float | None:
        finite = [value for value in values if value is not None]
        return round(fmean(finite), _DIGITS) if len(finite) == len(values) else None

    return LossCurve(steps=tuple(groups), loss=tuple(map(mean, groups.values())))


def _accuracy(task: TaskResult) -> Accuracy:
    scores, chances = np.array([(item.score, item.chance) for item in task.items]).T
    documents = sorted(item.doc_hash for item in task.items)
    return Accuracy(
        score=round(100 * scores.mean(), 3),
        chance=round(100 * chances.mean(), 3),
        above_chance=bool(item_interval(scores - chances).low > 0),
        protocol=digest([task.version, task.shots, task.metric, task.settings, documents]),
    )
