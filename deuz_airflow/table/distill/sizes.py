"""How many rows each step takes. The estimate shares this, so it needs no scikit-learn."""

import math

from deuz_airflow.table.distill_types import Distill

FEWEST_EXAMPLES = 200
_FEWEST_ALLOWED, _ENOUGH_ALLOWED = 5, 25
"""The wrong rows that a check expects at the promised agreement. With more, less of the allowance goes on chance."""


def first_sample(rows: int) -> int:
    return min(max(300, rows // 25), 1000)


def check_size(wish: Distill, rows: int) -> int:
    fewest, enough = (math.ceil(round(each / (1 - wish.agreement), 6)) for each in (_FEWEST_ALLOWED, _ENOUGH_ALLOWED))
    return min(rows, max(fewest, min(enough, rows // 8), rows // 250))


def fewest_sent(wish: Distill, rows: int, examples: int) -> int:
    """All of them, where they are too few for learning and checking to be worth their rounds."""
    first = first_sample(rows) * (examples < FEWEST_EXAMPLES)
    needed = first + check_size(wish, max(0, rows - first))
    return rows if 3 * needed > rows else needed
