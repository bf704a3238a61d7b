"""A figure as plain data, and its drawing: panels of curves above panels of effects."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from repro.analysis.render.svg import as_svg
from repro.analysis.stats import seed_interval
from repro.console import count
from repro.runs.sealed import digest
from repro.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

# Okabe and Ito's colours, which stay apart for colour-blind readers, and then some of Paul Tol's.
_OKABE_ITO = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
COLOURS = (*_OKABE_ITO, "#882255", "#999933", "#332288", "#44aa99", "#663333")
INK, MUTED, _GRID = "#1c2430", "#66707e", "#e6e9ee"
_PAPER: Any = {"marker": "D", "color": INK, "mfc": "white"}


@dataclass(frozen=True)
class Band:
    """Each point is (x, the seeds' mean, their lowest, their highest)."""

    label: str
    colour: str
    points: list[tuple[float, ...]]
    paper: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Panel:
    title: str
    x_is_tokens: bool
    bands: list[Band]
    marks: dict[float, str]


@dataclass(frozen=True)
class Effect:
    """One row of a panel of differences."""

    label: str
    panel: str
    """That panel's title. It names the baseline, which all its rows share."""
    unit: str
    detail: str = ""
    colour: str = COLOURS[0]
    values: list[float] = field(default_factory=list)
    diverged: int = 0
    paper: float | None = None
    tolerance: float = 0
    verdict: str = ""

    @property
    def lines(self) -> list[str]:
        lack = "" if self.values else " (no value)"
        label = self.label + (f" ({self.diverged} diverged)" if self.diverged else lack)
        return [line for text in (label, self.detail) for line in textwrap.wrap(printable(text), 72)]


@dataclass(frozen=True)
class StudyFigure:
    """All that is drawn. Its digest tells whether a stored figure is stale, whichever matplotlib drew it."""

    title: str
    caption: str
    panels: list[Panel]
    effects: list[Effect]

    @property
    def digest(self) -> str:
        return digest(asdict(self))


def draw(figure: StudyFigure) -> str:
    """As SVG."""
    import matplotlib
    from matplotlib.figure import Figure

    groups: dict[tuple[str, str], list[Effect]] = {}
    for effect in sorted(figure.effects, key=lambda each: each.unit):
        groups.setdefault((effect.unit, effect.panel), []).append(effect)
    sizes = [len(rows) * (0.1 + 0.14 * max(len(row.lines) for row in rows)) for rows in groups.values()]
    effects = sum(sizes) + 0.42 * len(groups) + 0.4 * len({unit for unit, _ in groups}) + 0.3
    across = math.ceil(len(figure.panels) / (math.ceil(len(figure.panels) / 3) or 1)) or 1
    lines = [figure.panels[first : first + across] for first in range(0, len(figure.panels), across)]
    curves = [2.9 + 0.18 * max(len(panel.bands) for panel in line) for line in lines]
    title, caption = textwrap.wrap(printable(figure.title), 90), textwrap.wrap(printable(figure.caption), 150)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9.5}):
        page = Figure(figsize=(10, 0.25 + 0.2 * len(title) + 0.15 * len(caption) + sum(curves) + effects))
        page.set_layout_engine("constrained", w_pad=0.12, hspace=0)  # a reader's font may be wider than ours
        page.suptitle("\n".join(title), x=0.008, ha="left", fontsize=12, weight="bold", color=INK)
        page.supxlabel("\n".join(caption), x=0.008, ha="left", fontsize=8.5, color=MUTED)
        *above, below = page.subfigures(len(lines) + 1, squeeze=False, height_ratios=[*curves, effects])[:, 0]
        for part, line in zip(above, lines, strict=True):
            for axes, panel in zip(part.subplots(1, len(line), squeeze=False)[0], line, strict=True):
                _draw_panel(axes, panel)
        column = below.subplots(len(groups), squeeze=False, height_ratios=sizes)[:, 0]
        lowest = {unit: axes for (unit, _), axes in zip(groups, column, strict=True)}
        for axes, rows in zip(column, groups.values(), strict=True):
            _draw_effects(axes, rows, lowest[rows[0].unit])
        _draw_key(below, figure)
        return as_svg(page, identifier=figure.digest)


def _style(axes: "Axes", title: str) -> None:
    lines = (textwrap.fill(printable(line), 40) for line in title.split("\n"))
    axes.set_title("\n".join(lines) or " ", loc="left", fontsize=9.5, color=INK)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelcolor=MUTED)
    axes.set_axisbelow(True)


def _draw_panel(axes: "Axes", panel: Panel) -> None:
    _style(axes, panel.title)
    axes.grid(color=_GRID)
    axes.locator_params(nbins=5)
    along = "tokens" if panel.x_is_tokens else "share of training"
    axes.set_xlabel(f"{along}; bands span all seeds", color=MUTED, fontsize=8.5)
    axes.xaxis.set_major_formatter(lambda value, _: count(value) if panel.x_is_tokens else f"{value:g}%")
    if not panel.x_is_tokens:
        axes.axhline(0, color=MUTED, linewidth=1)
    for place, word in panel.marks.items():
        axes.axvline(place, color=MUTED, linewidth=0.8, linestyle=":" if word == "decay" else "--")
        side, top = "right" if word == "decay" else "left", axes.get_xaxis_transform()
        axes.text(place, 0.99, word, transform=top, rotation=90, ha=side, va="top", size=8, color=MUTED)
    colours = []
    for band in panel.bands:
        if band.points:
            x, mean, low, high = zip(*band.points, strict=True)
            axes.fill_between(x, low, high, color=band.colour, alpha=0.16, linewidth=0)
            line = "." * (len(x) <= 6) + ("--" if band.colour in colours else "-")
            axes.plot(x, mean, line, color=band.colour, linewidth=1.4, label=f" {printable(band.label)}")
            colours.append(band.colour)
        if band.paper:
            axes.plot(*zip(*band.paper, strict=True), ":", **_PAPER, ms=3.5, linewidth=1, label=" The paper")
    if colours:
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize=8, borderaxespad=0)


def _draw_effects(axes: "Axes", effects: Sequence[Effect], lowest: "Axes") -> None:
    """The panels of one unit share the scale of the lowest."""
    _style(axes, " ")  # keeps the room for a heading that starts at the edge of the page
    place: Any = {"xycoords": ("subfigure fraction", "axes fraction"), "textcoords": "offset points"}
    heading = printable(effects[0].panel)
    axes.annotate(heading, (0.008, 1), (0, 5), **place, size=9, weight="bold", color=INK, in_layout=False)
    if axes is lowest:
        axes.set_xlabel(f"Difference, {effects[0].unit}. Negative is worse", color=MUTED, fontsize=8.5)
    else:
        axes.sharex(lowest)
        axes.tick_params(labelbottom=False)
    axes.grid(axis="x", color=_GRID)
    axes.axvline(0, color=MUTED, linewidth=1)
    for row, effect in enumerate(effects):
        values, colour = effect.values, effect.colour
        if values:
            axes.plot(values, [row] * len(values), "o", color=colour, alpha=0.45, ms=4, mew=0)
        if len(values) > 1 and not effect.diverged:
            mean, low, high = seed_interval(values)
            axes.errorbar(
                mean, row, xerr=(high - low) / 2, fmt="|", color=colour, ms=10, mew=2, linewidth=1.4
            )
        if effect.paper is not None:
            limits = effect.paper - effect.tolerance, effect.paper + effect.tolerance
            axes.fill_between(limits, row - 0.35, row + 0.35, color=INK, alpha=0.1, linewidth=0)
            axes.plot(effect.paper, row, **_PAPER, ms=5)
        if effect.verdict:
            edge = axes.get_yaxis_transform()
            axes.text(1.02, row, effect.verdict, transform=edge, va="center", size=8.5, color=colour)
    axes.set_yticks(range(len(effects)), ["\n".join(effect.lines) for effect in effects], fontsize=8.5)
    axes.set_ylim(len(effects) - 0.5, -0.5)
    for label, effect in zip(axes.get_yticklabels(), effects, strict=True):
        label.set_color(effect.colour)


def _draw_key(part: "SubFigure", figure: StudyFigure) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    key: dict[str, Any] = {
        "One seed": Line2D([], [], marker="o", color=MUTED, alpha=0.45, ms=4, mew=0, linestyle=""),
        "Mean and 95% interval": Line2D([], [], marker="|", color=MUTED, ms=10, mew=2),
    }
    if any(effect.paper is not None for effect in figure.effects):
        key["Published"] = Line2D([], [], **_PAPER, ms=5, linestyle="")
    if any(effect.paper is not None and effect.tolerance for effect in figure.effects):
        key["Its tolerance"] = Patch(color=INK, alpha=0.1, linewidth=0)
    part.legend(key.values(), key, loc="outside lower right", ncols=4, frameon=False, fontsize=8.5)
