"""Cutting rows into batches for a host that takes none below a minimum. What can't be fitted goes at full price."""

import math

from deuz_airflow.table.options import StoredOptions


def balanced(rows: int, most: int, least: int) -> int:
    """How many of the rows to put in the next batch, so that the later ones reach the minimum too if they can."""
    later = (math.ceil(rows / most) - 1) * least
    return min(most, rows - later) if rows - later >= least else min(most, rows)


def left_over(rows: int, most: int, least: int) -> int:
    if most < least:
        return rows
    return rows % most if math.ceil(rows / most) * least > rows else 0


def too_few_for_a_batch(options: StoredOptions) -> str:
    least = options.can.least_batch_requests
    return f"directly, at the standard price, since a batch for {options.model} must have {least:,} or more"
