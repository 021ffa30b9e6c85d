"""Real customer messages with their intents. They are not in the repository."""

import csv
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "data"
TEST, TRAIN = FOLDER / "banking77_test.csv", FOLDER / "banking77_train.csv"
RECORDED = FOLDER / "banking77_test_model_labels.csv"


def needs(*files):
    return pytest.mark.skipif(not all(file.exists() for file in files), reason="Banking77 is not here")


def read(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))
