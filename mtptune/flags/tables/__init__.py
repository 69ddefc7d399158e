"""The facts about engines, as data. One row for each dialect, kind of drafter, setting and flag."""
