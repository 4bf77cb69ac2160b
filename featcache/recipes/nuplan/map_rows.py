"""The rows that the devkit's map objects look up in its pandas tables, found faster.

The devkit copies a table twice to find a row, and a search through the roadblocks asks for the same ones many times.
"""

from __future__ import annotations

import sys
from typing import Any, Callable

import numpy as np

_KEPT_ANSWERS = 500  # of up to 20 KB each
Lookup = Callable[[Any, str, str], Any]  # (table, column, value)


def speed_up_map_rows(utils: Any) -> None:
    """For the modules beside `utils`, which only read the rows. Whoever else imports its functions gets its own."""

    def one_row(table: Any, column: str, value: str) -> Any:
        places = [] if column == "fid" else _places(table, column, value)
        return table.iloc[places[0]] if len(places) == 1 else utils.get_row_with_value(table, column, value)

    faster = {"get_all_rows_with_value": _remembering(_all_rows), "get_row_with_value": _remembering(one_row)}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{utils.__package__}.") and module is not utils:
            for name, lookup in faster.items():
                if vars(module).get(name) is getattr(utils, name):
                    setattr(module, name, lookup)


def speed_up_proximity(map_class: Any) -> None:
    """The devkit tests every row of a layer, and copies those that are near. A fork's own way of it is left alone."""
    code = getattr(getattr(map_class, "_get_proximity_map_object", None), "__code__", None)
    if code is not None and set(code.co_names) - {"get_map_object"} == {"_get_vector_map_layer", "intersects"}:
        map_class._get_proximity_map_object = _objects_in


def _objects_in(self: Any, patch: Any, layer: Any) -> list[Any]:
    table = self._get_vector_map_layer(layer)
    shapes = table["geometry"].values
    near = np.sort(shapes.sindex.query(patch))  # by their bounds
    ids = table["fid"].take(near[shapes[near].intersects(patch)])
    return [self.get_map_object(one, layer) for one in ids]


def _places(table: Any, column: str, value: str) -> Any:
    with np.errstate(invalid="ignore"):  # a NULL id is NaN, and equals no value
        return np.flatnonzero(table[column].to_numpy().astype(int) == int(value))


def _all_rows(table: Any, column: str, value: str) -> Any:
    return table.take(_places(table, column, value))


def _remembering(lookup: Lookup) -> Lookup:
    answers: dict[tuple[int, str, str], tuple[Any, Any]] = {}

    def remembered(elements: Any, column_label: str, desired_value: str) -> Any:  # the devkit's names
        question = id(elements), column_label, desired_value
        if question not in answers:
            if len(answers) >= _KEPT_ANSWERS:
                del answers[next(iter(answers))]
            # While the table is held here, no other can get its id.
            answers[question] = elements, lookup(elements, column_label, desired_value)
        return answers[question][1]

    return remembered
