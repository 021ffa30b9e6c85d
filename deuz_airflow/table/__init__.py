"""One table: sources, prompts, the plan, the journal and Parquet. Knows no Airflow."""
