from collections import Counter

import pyarrow.parquet as pq
import pytest

from deuz_airflow import Distill
from tests.support.topics import agreement_in, answering, schema_for, topics

TABLE = topics(2000)
SCHEMA = schema_for(f"topic {n}" for n in range(10))
VECTORS = Distill(features="embedding")
OPTIONS = {"output_schema": SCHEMA, "distill": VECTORS}


@pytest.fixture
def label(job):
    """Runs the job on a table of topics, whose truth the model then knows."""

    def run(table=TABLE, **options):
        job.sim.answer = answering(table)
        return job.run(table, **OPTIONS | options)

    return run


def local_rows(job):
    return Counter(job.column("llm_tier"))["local"]


def assert_sound(job, agreement=0.95):
    assert agreement_in(pq.read_table(job.output)) >= agreement
    assert len(set(job.billed)) == len(job.billed)
    assert sum(job.column("llm_cost_usd")) == pytest.approx(job.sim.bill, abs=1e-12)
