import pyarrow.parquet as pq

JOB = ["tickets.csv", "out.parquet", "-m", "openai:text-embedding-3-small", "-p", "{{ row.body }}", "--dimensions", "8"]


def test_a_table_is_estimated_embedded_and_reported(deuz, sim):
    assert deuz("estimate", *JOB, "--embed", "--json").json["rows_to_send"] == 3
    summary = deuz("embed", *JOB, "--poll-interval", "0.02", "--json").json
    assert (summary["rows_by_status"]["succeeded"], summary["spent_usd"]) == (4, sim.bill)
    assert pq.read_schema("out.parquet").field("embedding").type.list_size == 8
    assert deuz("report", "out.parquet", "--to", "page.html").code == 0


def test_its_help_has_no_flag_for_answers(deuz):
    flags = deuz("embed", "--help").out.split()
    assert ("--task-type" in flags, "--temperature" in flags, "--embed" in flags) == (True, False, False)
