"""`repro study`, from its arguments to its verdicts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from repro import console
from repro.config.compose import choices, given, parse_options
from repro.errors import CheckFailed, UserError
from repro.evaluation.options import EvalOptions
from repro.files import locked, write_atomically
from repro.jobs.site import runs_root, site_environment
from repro.planning.forecast import make_forecast
from repro.schema import Frozen
from repro.studies.arrays import submit_runs
from repro.studies.collect import check_inputs, collect
from repro.studies.definition import SeedCount, Study, load_registration, load_scale, load_study, study_names
from repro.studies.design import Design, compose_designs, registered_designs
from repro.studies.local import find_devices, run_locally
from repro.studies.pending import PendingRun, StudyOrder, describe_cost, plan_runs
from repro.studies.report import StudyReport
from repro.studies.results.drawing import draw
from repro.studies.results.publish import publication
from repro.studies.results.stored import Results, describe_setting
from repro.studies.retrain import Retraining
from repro.tables import Table, print_table, print_text, printable
from repro.training.start import mix_of


class _Settings(Frozen):
    scale: str = "cpu"
    seeds: SeedCount | None = None
    workers: PositiveInt | None = None


class _OneSeed(Frozen):
    seed: NonNegativeInt | None = None


def list_studies(config_dirs: Sequence[Path]) -> None:
    studies = (load_study(name, config_dirs) for name in study_names(config_dirs))
    lines = ((each.name, str(len(each.arms)), str(each.seeds), each.title) for each in studies)
    print_table(Table.of(("Study", "Arms", "Seeds", "Question"), lines, "lrrl"))


def run_studies(
    names: Sequence[str],
    words: Sequence[str],
    config_dirs: Sequence[Path],
    *,
    mode: str,
    again: bool,
    fail_if_contradicted: bool = False,
) -> None:
    """`mode` is `local`, `slurm`, `dry_run` or `collect`."""
    os.environ.update(site_environment())
    order, stored = _read_order(names, words, config_dirs, again)
    runs = _plan(order, stored, config_dirs)
    if mode == "collect":
        _collect_all(runs, stored)
    elif mode == "slurm" and runs:
        _announce(runs, order, devices=0)
        check_inputs(runs, order, stored)
        flags = [f"--config-dir={folder.resolve()}" for folder in config_dirs] + ["--again"] * again
        flags += ["--fail-if-contradicted"] * fail_if_contradicted
        return submit_runs(runs, order, ["study", *names, *words, *flags, "--collect"])
    else:
        _train_here(runs, order, stored, dry_run=mode == "dry_run")
    if mode == "dry_run":
        return None
    contradicted = _report(order, stored)
    _point_to_fresh_seeds(order, stored, config_dirs)
    if contradicted and fail_if_contradicted:
        raise CheckFailed(f"these claims are contradicted at this scale: {'; '.join(contradicted)}.")
    return None


def run_registration(
    name: str, names: Sequence[str], words: Sequence[str], config_dirs: Sequence[Path], *, dry_run: bool
) -> None:
    """One study after another, so that each is judged and published as soon as it is complete."""
    os.environ.update(site_environment())
    order, stored = _read_order(names, words, config_dirs, again=False, registered=name)
    if dry_run:
        return _train_here(_plan(order, stored, config_dirs), order, stored, dry_run=True)
    publishes = Path("REPRODUCE.md").is_file() and stored.folder.resolve() == Path("results").resolve()
    failed = []
    for design in order.designs:
        one = replace(order, designs=[design])
        if runs := _plan(one, stored, config_dirs):
            try:
                _train_here(runs, one, stored, dry_run=False)
            except CheckFailed as error:
                console.warn(str(error))
                failed.append(design.study.name)
        _report(one, stored)
        # The last study publishes in any case, since an earlier attempt may have been cut off just here.
        if publishes and (runs or design is order.designs[-1]):
            publication(Path()).write()
            console.say("The table of claims and its figures are up to date.")
    if failed:
        raise CheckFailed(f"some runs of {', '.join(failed)} gave no result. The same command resumes them.")
    return None


def retrain_claim(
    names: Sequence[str],
    number: int,
    words: Sequence[str],
    config_dirs: Sequence[Path],
    *,
    dry_run: bool,
    again: bool,
    registered: str | None = None,
) -> None:
    os.environ.update(site_environment())
    seeds = [word for word in words if word.startswith("seed=")]
    others = [word for word in words if word not in seeds]
    order, stored = _read_order(names, others, config_dirs, again, registered)
    claims = load_study(order.designs[0].study.name, config_dirs).claims
    job = Retraining.of(order, stored, claims, number, parse_options(_OneSeed, seeds).seed)
    _train_here(_plan(job.order, job.results, config_dirs), job.order, job.results, dry_run=dry_run)
    if not dry_run:
        job.show()


def _plan(order: StudyOrder, stored: Results, config_dirs: Sequence[Path]) -> list[PendingRun]:
    return plan_runs(order, stored, [load_study(name, config_dirs) for name in study_names(config_dirs)])


def _announce(runs: Sequence[PendingRun], order: StudyOrder, devices: int) -> None:
    console.say(describe_cost(runs, order.scale, devices))
    if not runs:
        registered = any(design.registration for design in order.designs)
        how = "name new folders with results= and run_dir=" if registered else "add --again"
        console.say(f"To train them anew, {how}.")
    _check_arms(runs)


def _train_here(runs: Sequence[PendingRun], order: StudyOrder, stored: Results, *, dry_run: bool) -> None:
    devices = find_devices(order.scale)[: order.workers]
    alone = all(pending.lineage.config.cluster.ranks == 1 for pending in runs)
    _announce(runs, order, len(devices) if alone else 0)
    if dry_run:
        lines = ((each.label, console.count(each.tokens_left), each.setting) for each in runs)
        print_table(Table.of(("Run", "Tokens left", "Backend and layout"), lines, "lrl"))
    elif runs:
        if not (alone and devices):
            lack = "needs a GPU, and none was found" if alone else "needs more than one process per run"
            raise UserError(f"scale={order.scale.name} {lack}. Add --slurm on a cluster, or use scale=cpu.")
        check_inputs(runs, order, stored)
        with locked(order.run_dir / ".lock", wait=False):
            run_locally(runs, order, stored, devices)


def _read_order(
    names: Sequence[str],
    words: Sequence[str],
    config_dirs: Sequence[Path],
    again: bool,
    registered: str | None = None,
) -> tuple[StudyOrder, Results]:
    def having(*keys: str) -> list[str]:
        return [word for word in words if word.partition("=")[0].partition(".")[0] in keys]

    settings = parse_options(_Settings, having(*_Settings.model_fields))
    registration = None if registered is None else load_registration(registered, config_dirs)
    if registration and (
        fixed := [word for word in words if word not in having("workers", "run_dir", "results")]
    ):
        raise UserError(
            f"{fixed[0]} would change what is registered. Give only workers=, run_dir= or results=."
        )
    if registration and not registration.studies:
        raise UserError(f"{registered} registers no study. List them under 'studies' in its file.")
    scale = load_scale(registration.scale if registration else settings.scale, config_dirs)
    overrides = [
        word for word in words if word not in having(*_Settings.model_fields, "run_dir", "results", "eval")
    ]
    if given(scale.overrides, "cluster") and os.environ.get("REPRO_CLUSTER"):
        overrides.insert(0, f"cluster={os.environ['REPRO_CLUSTER']}")
    evaluation = (f"suite={scale.suite}", *(word.removeprefix("eval.") for word in having("eval")))
    options = parse_options(EvalOptions, evaluation)
    tasks = frozenset(options.chosen_suite().tasks)
    if registration:
        designs = registered_designs(registration, names, config_dirs)
    else:
        designs = compose_designs(_named(names, scale.name, config_dirs), scale, overrides, config_dirs)
    for surprise in (each for design in designs for each in design.surprises(overrides)):
        console.warn(surprise)
    run_dir = Path(given(words, "run_dir") or runs_root() / "studies").expanduser().resolve()
    stored = Results(Path(given(words, "results") or "results").expanduser())
    for index, design in enumerate(() if registration else designs):
        if not given(overrides, "parallel.tensor") and (tensor := _tensor_as_begun(design, run_dir, stored)):
            console.say(f"{design.study.name} was started with parallel.tensor={tensor}, so it keeps that.")
            kept = [*overrides, f"parallel.tensor={tensor}"]
            (designs[index],) = compose_designs([design.study], scale, kept, config_dirs)
    order = StudyOrder(
        designs,
        scale,
        run_dir,
        evaluation,
        frozenset() if options.allow_code is False else tasks,  # only lm-eval knows which tasks run code
        settings.seeds,
        settings.workers,
        again,
    )
    return order, stored


def _named(names: Sequence[str], scale: str, config_dirs: Sequence[Path]) -> list[Study]:
    """`all` stands for every study that is made for the scale."""
    chosen = dict.fromkeys(
        each for name in names for each in (study_names(config_dirs) if name == "all" else [name])
    )
    studies = (load_study(name, config_dirs) for name in chosen)
    return [study for study in studies if study.name in names or study.runs_at(scale)]


def _tensor_as_begun(design: Design, run_dir: Path, stored: Results) -> int | None:
    """The tensor size of the study's runs or results, if it has none at its cluster's default."""
    config = design.arms[design.study.baseline].config
    for tensor in (config.parallel.tensor, 1, 2, 4, 8) if config.cluster.gpu else ():
        split = config.model_copy(update={"parallel": config.parallel.model_copy(update={"tensor": tensor})})
        setting = describe_setting(split, config.cluster.ranks)
        has_runs = any((run_dir / arm.file_stem(setting)).exists() for arm in design.arms.values())
        if has_runs or setting in stored.settings(design.arms.values()):
            return None if tensor == config.parallel.tensor else tensor
    return None


def _check_arms(runs: Sequence[PendingRun]) -> None:
    """What `repro plan` checks."""
    warnings: list[str] = []
    for pending in {(pending.lineage.arm_key, pending.setting): pending for pending in runs}.values():
        try:
            warnings += make_forecast(pending.config, mix_of(pending.config)).warnings
        except UserError as error:
            raise UserError(f"{pending.label}: {error}") from None
    for warning in dict.fromkeys(warnings):
        console.warn(warning)


def _collect_all(runs: Sequence[PendingRun], stored: Results) -> None:
    for pending in runs:
        try:
            console.say(f"{pending.label}: {collect(pending, stored)}")
        except CheckFailed as error:
            console.warn(f"{pending.label} has no result: {error}.")


def _report(order: StudyOrder, stored: Results) -> list[str]:
    """Prints each study's verdicts, draws its figure, and returns the claims that are contradicted."""
    contradicted = []
    for design in order.designs:
        report = StudyReport.of(design, stored, design.setting, order.seeds)
        print_text(design.study.heading)
        print_text(f"Scale {design.scale.name}: {report.size}; {report.setting}.")
        print_table(report.table())
        if figure := report.figure():
            path = order.run_dir / "figures" / f"{design.figure_name}.svg"
            write_atomically(path, draw(figure))
            console.say(f"The figure is {path}.")
        contradicted += [
            printable(f"{claim.says} ({design.study.name})")
            for claim, finding in report.findings
            if finding.verdict == "contradicted at this scale"
        ]
    return contradicted


def _point_to_fresh_seeds(order: StudyOrder, stored: Results, config_dirs: Sequence[Path]) -> None:
    """Where the table of claims shows other values than those just printed."""
    seeds = {result.config.seed for result in stored.all()}
    for name in choices("registration", config_dirs):
        registration = load_registration(name, config_dirs)
        studies = [each.study.name for each in order.designs if each.study.name in registration.studies]
        if studies and registration.scale == order.scale.name and registration.first_seed in seeds:
            for design in registered_designs(registration, studies, config_dirs):
                if not StudyReport.of(design, stored, design.setting).fresh_runs_left:
                    console.say(
                        f"The table of claims judges {design.study.name} on fresh seeds instead. "
                        f"To see those: repro study --registered {name} {design.study.name}"
                    )
