"""A DAG file for the tests that boot real Airflow."""

from datetime import timedelta

from airflow.sdk import DAG

from deuz_airflow import DeuzBatchOperator

with DAG("one_task"):
    DeuzBatchOperator(
        task_id="label",
        deuz_conn_id="stored",
        model="openai:gpt-5-mini",
        source="{{ dag_run.conf.source }}",
        output_path="{{ dag_run.conf.output_path }}",
        prompt="{{ row.body }}",
        poll_interval=0.5,
        retries=1,
        retry_delay=timedelta(0),
    )

with DAG("keyless"):
    DeuzBatchOperator(
        task_id="label",
        deuz_conn_id="keyless",
        model="bedrock:us.anthropic.claude-haiku-5-5",
        source="{{ dag_run.conf.source }}",
        output_path="{{ dag_run.conf.output_path }}",
        prompt="{{ row.body }}",
        poll_interval=0.5,
    )
