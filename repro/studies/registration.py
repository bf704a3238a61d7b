"""Holds a registration to what it said when it began. The results folder keeps that in registered.json."""

from collections.abc import Sequence
from pathlib import Path

from repro.errors import UserError
from repro.parsing import Frozen
from repro.runs.folder import RunFolder
from repro.runs.sealed import digest, read_as, write_record
from repro.runs.withheld import release
from repro.studies.definition import Registration
from repro.studies.design import Design, registered_designs
from repro.studies.lineage import measuring, with_seed
from repro.studies.stored import Results

_FILE = "registered.json"
_OPEN_TO_CHANGE = {"says", "paper", "headline", "technique"}
"""Keys of a claim that are wording, or can only withdraw a verdict in its favour."""


class _Terms(Frozen):
    """What was registered of one study."""

    seeds: tuple[int, int]
    """The first, and the one after the last."""
    arms: dict[str, str]
    """Each one's key."""
    rules: str
    """A digest of its claims, and of how the arms are measured."""

    @classmethod
    def of(cls, design: Design) -> "_Terms":
        assert design.seeds
        study, arms = design.study, design.arms
        claims = [each.model_dump(exclude_defaults=True, exclude=_OPEN_TO_CHANGE) for each in study.claims]
        measured = {name: measuring(arm.config) for name, arm in arms.items()}
        scored = [study.evaluate_at, design.scale.suite] if study.evaluate_at else None
        return cls(
            seeds=(design.seeds.start, design.seeds.stop),
            arms={name: arm.arm_key for name, arm in arms.items()},
            rules=digest([claims, design.end, scored, design.setting, measured]),
        )

    def shares_a_run(self, other: "_Terms") -> bool:
        overlap = self.seeds[0] < other.seeds[1] and other.seeds[0] < self.seeds[1]
        return overlap and not set(self.arms.values()).isdisjoint(other.arms.values())


class _Record(Frozen):
    registrations: dict[str, dict[str, _Terms]]
    """By name, then by study."""


def _read(stored: Results) -> dict[str, dict[str, _Terms]]:
    file = stored.folder / _FILE
    return read_as(_Record, file).registrations if file.exists() else {}


def record_terms(registration: Registration, stored: Results, config_dirs: Sequence[Path]) -> None:
    """Of all its studies, before the first of them trains."""
    begun = _read(stored)
    if registration.name in begun:
        return
    designs = registered_designs(registration, config_dirs=config_dirs)
    ours = {design.study.name: _Terms.of(design) for design in designs}
    for name, theirs in begun.items():
        if any(first.shares_a_run(second) for first in ours.values() for second in theirs.values()):
            raise UserError(
                f"{registration.name} has arms and seeds of the registration {name}, so they are not fresh. "
                f"Give it first_seed: {_next_seed(begun)}."
            )
    write_record(stored.folder / _FILE, _Record(registrations=begun | {registration.name: ours}).plain())


def _next_seed(begun: dict[str, dict[str, _Terms]]) -> int:
    return max((terms.seeds[1] for studies in begun.values() for terms in studies.values()), default=0)


def changed_terms(design: Design, stored: Results) -> str:
    """What differs from when its registration began, in words."""
    if not design.registration or (studies := _read(stored).get(design.registration)) is None:
        return ""
    if studies.keys() != design.registered_with:
        return "its list of studies"
    then, now = studies[design.study.name], _Terms.of(design)
    changed = [key for key, value in then if value != getattr(now, key)]
    return f"the {' and '.join(changed)} of {design.study.name}" if changed else ""


def check_terms(design: Design, stored: Results) -> None:
    if changed := changed_terms(design, stored):
        raise UserError(
            f"the registration {design.registration} has changed {changed} since it began, as "
            f"{stored.folder / _FILE} shows. Restore that, and register what is new under another name "
            f"with first_seed: {_next_seed(_read(stored))}."
        )


def release_runs(design: Design, run_dir: Path) -> None:
    """Those that were set aside too."""
    for arm in design.arms.values():
        for seed in design.seeds or ():
            path = run_dir / with_seed(arm, seed).file_stem(design.setting)
            for each in (path, *path.parent.glob(f"{path.name}.old*")):
                release(RunFolder(each))
