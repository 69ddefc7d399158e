"""The colours of the page and its plots. Each light colour is unique, as a plot is recoloured by value."""

CATEGORIES = ("one", "two", "three", "four", "five", "six")

_PAIRS = {
    "paper": ("#ffffff", "#14171c"),
    "panel": ("#f4f6f8", "#1e232b"),
    "ink": ("#1b2129", "#e6e9ee"),
    "muted": ("#59636f", "#9ba5b2"),
    "rule": ("#dde2e7", "#323a45"),
    "good": ("#0b7a55", "#46c795"),
    "bad": ("#c03a2b", "#ff8672"),
    "warn": ("#8f5b00", "#e9b44c"),
    "neutral": ("#7f8c9b", "#7f8b9a"),
    "base": ("#2563c9", "#74a9ff"),
    "one": ("#0072b2", "#5cb4ee"),
    "two": ("#d55e00", "#ff9a52"),
    "three": ("#008f68", "#3fd0a4"),
    "four": ("#b4508a", "#ee9ac9"),
    "five": ("#8a7500", "#ddd04e"),
    "six": ("#6b54c6", "#b0a0ff"),
}
LIGHT = {name: light for name, (light, _) in _PAIRS.items()}
DARK = {name: dark for name, (_, dark) in _PAIRS.items()}
