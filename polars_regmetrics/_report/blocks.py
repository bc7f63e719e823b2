"""The blocks that a section is made of. Equal blocks of different views are written once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl
import polars.selectors as cs

from polars_regmetrics._charts.drawing import ChartStyle, Spec


class Link(NamedTuple):
    """A link to the section with the id `section`, or to one `segment` of the explorer."""

    text: str
    section: str = "explorer"
    segment: int | None = None


@dataclass(frozen=True)
class Paragraph:
    """Text. `role` is its CSS class."""

    text: str
    role: str = ""


class Tile(NamedTuple):
    """One figure, with a `label` above it and a `note` below it."""

    label: str
    value: str
    note: str


@dataclass(frozen=True)
class Tiles:
    """A row of figures."""

    tiles: tuple[Tile, ...]


class Bar(NamedTuple):
    """A figure's `label` and `text`, and its size as a `share` of the largest beside it."""

    label: str
    text: str
    share: float


@dataclass(frozen=True)
class SentenceList:
    """Sentences under a `title`, each optionally with a link to its evidence."""

    title: str
    sentences: tuple[tuple[str, Link | None], ...]
    role: str
    note: str = ""
    bars: tuple[tuple[Bar, ...], ...] = ()
    """For each sentence, the figures that it compares."""


class Cell(NamedTuple):
    """A cell's `text`, and a smaller line under it such as an interval."""

    text: str
    note: str = ""
    segment: int | None = None
    """The segment of the explorer that the cell opens."""
    source: str = ""
    """The column of the table's `export` that holds its number."""


@dataclass(frozen=True)
class Table:
    """Each column's heading and cells. Its first column names the rows."""

    title: str
    columns: tuple[tuple[str, tuple[Cell, ...]], ...]
    export: pl.DataFrame = field(compare=False)
    """The unformatted figures, for the CSV file."""
    is_by_model: bool = False
    """Whether each row is the model in the column `predicted` of `export`."""
    is_collapsed: bool = False

    def select_shown_columns(self) -> pl.DataFrame:
        """Return `export` without the numbers that are not on the screen."""
        sources = {cell.source for _, cells in self.columns for cell in cells[:1]}
        shown = {name + suffix for name in sources for suffix in ("", "_lo", "_hi")}
        return self.export.drop(
            (cs.float() - cs.by_name(*shown, "period", require_all=False)) | cs.nested()
        )

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        """The cells, row by row."""
        return list(zip(*(cells for _, cells in self.columns), strict=True))


@dataclass(frozen=True)
class Figure:
    """A chart of the table `name`, and its caption. It may serve every model."""

    name: str
    title: str
    caption: str
    plot: Callable[[ChartStyle], Spec] = field(compare=False)
    legend: tuple[str, ...] = ()
    """The models that it draws together. Without any, it draws the selected one."""
    metric_name: str | None = None
    """The selected metric, if the table depends on it."""

    @property
    def key(self) -> tuple[str, str | None]:
        """What identifies the chart."""
        return self.name, self.metric_name


class FigureSpec(NamedTuple):
    """How to draw a table that no metric changes. It shows all models if `is_shared`."""

    plot: Callable[..., Spec]
    title: str
    caption: str
    is_shared: bool = False


@dataclass(frozen=True)
class Calls:
    """Pairs of a table's name and the Python that returns it."""

    calls: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Explorer:
    """The position of the segment explorer, with the table that replaces it without JavaScript."""

    fallback: Table = field(compare=False)


type Block = Paragraph | Tiles | SentenceList | Table | Figure | Explorer | Calls
