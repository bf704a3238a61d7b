"""A study at a scale: each arm composed into a checked config."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from repro import console
from repro.config.compose import given
from repro.config.schema import Config
from repro.config.sources import find
from repro.data.mix import load_mix
from repro.errors import UserError, suggest
from repro.huggingface.locate import is_pretrained
from repro.parsing import parse, setting_key
from repro.quantities import resolve
from repro.start.decide import compose_start
from repro.start.pretrained import origin_of
from repro.studies.claims import Reference
from repro.studies.definition import Arm, Registration, Scale, Study, check_places, load_scale, load_study
from repro.studies.lineage import Lineage, describe_setting, mix_digest
from repro.studies.stored import Result

_SET_FOR_EACH_RUN = ("seed", "from", "train.stop_at", "run_dir")
_SET_BY_THE_STUDY = ("experiment", "precision", "seed", "train.stop_at", "run_dir")
_FOR_RANDOM_WEIGHTS = ("model", "optimizer", "bf16_blocks")


@dataclass(frozen=True)
class Design:
    study: Study
    scale: Scale
    arms: dict[str, Lineage]
    """At seed 0."""
    seeds: range | None = None
    """Exactly these, in place of the study's own number."""
    registration: str = ""
    registered_with: frozenset[str] = frozenset()
    """All the studies of that registration."""
    tasks: frozenset[str] = frozenset()
    """What its checkpoints are scored on. If none are named, whatever scores are stored count."""
    techniques: dict[Reference, "Design"] = field(default_factory=dict)
    """For each technique that its claims name, a design that has just the claim which tests it."""

    @property
    def end(self) -> float:
        return self.study.end_at(self.scale)

    @property
    def setting(self) -> str:
        return describe_setting(self.arms[self.study.baseline].config)

    @property
    def figure_name(self) -> str:
        return "_".join(filter(None, (self.study.name, self.scale.name, self.registration)))

    def view(self, result: Result) -> Result:
        """Without the scores that others asked for, so that these cannot change a verdict."""
        steps = steps_at(self.study.evaluate_at, result.lineage)
        return result.scored_on(self.tasks, steps) if self.tasks and steps else result

    def is_served_by(self, result: Result) -> bool:
        """Whether the run went far enough, and has its scores. Another study may have needed less."""
        seen = self.view(result)
        is_scored = (
            steps_at(self.study.evaluate_at, seen.lineage) <= seen.accuracy.keys() - seen.failed.keys()
        )
        has_ended = result.step >= resolve(self.end, result.config.train.steps)
        return result.status == "diverged" or (has_ended and is_scored)

    def is_one_run(self, first: str, second: str) -> bool:
        return self.arms[first].arm_key == self.arms[second].arm_key

    def surprises(self, overrides: Sequence[str]) -> Iterator[str]:
        """Where the study will not test what it seems to. `overrides` are those of the command line."""
        study, keys = self.study, set(map(setting_key, overrides))
        for name, arm in study.arms.items():
            own = (*arm.overrides, *arm.scales.get(self.scale.name, ()))
            for key in sorted(key for key in keys if given(own, key)):
                yield f"{study.name}, arm {name}, sets {key} itself, so yours does not apply to it."
        for first, second in dict.fromkeys((claim.arm, claim.against) for claim in study.claims):
            if first != second and self.is_one_run(first, second):
                yield f"{study.name} compares {first} with {second}, but here they are the same run."


def steps_at(points: Iterable[float], lineage: Lineage) -> set[int]:
    """Those of the arm's own, and not of its trunk."""
    steps = (resolve(point, lineage.config.train.steps) for point in points)
    return {step for step in steps if step > lineage.branch_step}


def compose_designs(
    studies: Sequence[Study], scale: Scale, overrides: Sequence[str] = (), config_dirs: Sequence[Path] = ()
) -> list[Design]:
    for key in _SET_BY_THE_STUDY:
        if given(overrides, key):
            raise UserError(f"a study sets {key} for each arm itself, so it takes no {key}=. Leave it out.")
    if (source := given(overrides, "from")) and not is_pretrained(source):
        raise UserError(
            f"from={source} is not a Hugging Face model. A study can start from such a model, given as a "
            "folder or a Hub name, but not from a run."
        )
    # Studies share arms, and Hydra takes a tenth of a second for each.
    composer = functools.cache(lambda lines: compose_start(lines, config_dirs)[0])
    digest_of = functools.cache(lambda data: mix_digest(load_mix(data.mix, data.tokenizer)))

    def compose(study: Study) -> Design:
        check_places(study, scale, config_dirs)
        arms: dict[str, Lineage] = {}
        for name, arm in study.arms.items():
            try:
                config = _compose_arm(study, arm, scale, overrides, composer)
                arms[name] = _lineage(arm, config, digest_of(config.data), arms)
            except UserError as error:
                raise UserError(f"{study.name}, arm {name}: {error}") from None
        if len({describe_setting(each.config) for each in arms.values()}) > 1:
            raise UserError(
                f"the arms of {study.name} differ in backend or layout. Set those for all arms alike."
            )
        named = {(claim.technique, claim.unit) for claim in study.claims if claim.technique}
        techniques = {each: compose(_study_of(each, unit, config_dirs)) for each, unit in named}
        return Design(study, scale, arms, techniques=techniques)

    return [compose(study) for study in studies]


def _study_of(technique: Reference, unit: str, config_dirs: Sequence[Path]) -> Study:
    study = load_study(technique.study, config_dirs)
    if technique.claim > len(study.claims):
        count = console.plural(len(study.claims), "claim")
        raise UserError(f"a 'technique' names {technique}, but that study has {count}.")
    claim = study.claims[technique.claim - 1]
    if claim.unit != unit:
        raise UserError(f"a 'technique' names {technique}, which is not in {unit.strip()}. Name one that is.")
    return study.only(claim.arms).replace(claims=(claim.replace(technique=None),))


def registered_designs(
    registration: Registration, names: Sequence[str] = (), config_dirs: Sequence[Path] = ()
) -> list[Design]:
    """In the registered order: all its studies, or those in `names`."""
    for name in names:
        if name not in registration.studies:
            raise UserError(
                f"{registration.name} has no study '{name}'. {suggest(name, registration.studies)}"
            )
    chosen = {name: each for name, each in registration.studies.items() if name in names or not names}
    whole = (load_study(name, config_dirs) for name in chosen)
    studies = [study.only(chosen[study.name].arms or study.arms) for study in whole]
    scale, first = load_scale(registration.scale, config_dirs), registration.first_seed

    def on_fresh_seeds(design: Design, seeds: int) -> Design:
        own = registration.studies.get(design.study.name)
        seeds = own.seeds if own else seeds
        techniques = {name: on_fresh_seeds(each, seeds) for name, each in design.techniques.items()}
        return replace(design, seeds=range(first, first + seeds), techniques=techniques)

    return [
        replace(
            on_fresh_seeds(each, chosen[each.study.name].seeds),
            registration=registration.name,
            registered_with=frozenset(registration.studies),
        )
        for each in compose_designs(studies, scale, registration.overrides, config_dirs)
    ]


def _compose_arm(
    study: Study, arm: Arm, scale: Scale, users: Sequence[str], composer: Callable[[tuple[str, ...]], Config]
) -> Config:
    experiment = [f"experiment={study.experiment}"]
    scaled = [*scale.overrides, *scale.experiments.get(study.experiment, ())]
    if given(users, "from"):  # the model's own defaults replace the paper's experiment, at the scale's length
        experiment = [] if find(f"experiment/{study.experiment}", ()) else experiment
        scaled = [line for line in scaled if not setting_key(line).startswith(_FOR_RANDOM_WEIGHTS)]
    before = (*experiment, f"precision={arm.precision}", *scaled, *study.scales.get(scale.name, ()))
    after = (*arm.overrides, *arm.scales.get(scale.name, ()))
    lines = (*before, *users, *after)
    if key := next((key for key in _SET_FOR_EACH_RUN if given((*before, *after), key)), None):
        raise UserError(
            f"a study sets {key} for each run itself. Remove it from the study's and scale's files."
        )
    config = composer(lines)
    if arm.length == arm.rate == 1:
        return config
    data = config.plain()
    data["train"]["steps"] = round(config.train.steps * arm.length)
    data["optimizer"] |= {"lr": config.optimizer.lr * arm.rate, "min_lr": config.optimizer.min_lr * arm.rate}
    return parse(Config, data)


def _lineage(arm: Arm, config: Config, mix: str, earlier: dict[str, Lineage]) -> Lineage:
    if arm.branch is None:
        return Lineage(config=config, mix=mix, pretrained=bool(config.fork_from), origin=origin_of(config))
    trunk = earlier[arm.branch.arm]
    step = resolve(arm.branch.at, trunk.config.train.steps)
    if not trunk.branch_step < step < config.train.steps:
        raise UserError(
            f"it branches at step {step}, which must lie between steps {trunk.branch_step} and "
            f"{config.train.steps}. Raise train.steps."
        )
    return Lineage(config=config, mix=mix, trunk=trunk, branch_step=step)
