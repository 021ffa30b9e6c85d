"""The "Batches" tab in Airflow's UI, and the link to it from a task."""
