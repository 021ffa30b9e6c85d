"""What outputs and their journals say, as one view for `deuz status`, the report page and the tab in Airflow."""
