"""What a plot shows, apart from how it is drawn."""

from dataclasses import dataclass
from typing import Literal

Colour = Literal["good", "bad", "neutral", "base"]
Stroke = Literal["dots", "rings", "line", "dashes"]


@dataclass(frozen=True)
class Reference:
    value: float
    label: str


@dataclass(frozen=True)
class Row:
    label: str
    value: float
    low: float | None = None
    high: float | None = None
    colour: Colour = "neutral"


@dataclass(frozen=True)
class RowChart:
    """One labelled value a row, with its interval."""

    title: str
    axis: str
    rows: list[Row]
    reference: Reference | None = None
    bars: bool = False


@dataclass(frozen=True)
class Series:
    label: str
    points: list[tuple[float, float]]
    stroke: Stroke
    colour: Colour | int  # a number picks from the palette for categories


@dataclass(frozen=True)
class XyChart:
    title: str
    x_axis: str
    y_axis: str
    series: list[Series]
    reference: Reference | None = None
    y_max: float | None = None


Chart = RowChart | XyChart
