"""One batch: requests, providers, prices and budgets. Knows neither Arrow nor Airflow."""
