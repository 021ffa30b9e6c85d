from tests.support.memory import peak_mb


def test_a_long_answer_that_many_rows_share_is_published_and_read_back_a_few_rows_at_a_time(job):
    rows = [{"text": str(min(n, 1000))} for n in range(11_000)]
    job.sim.answer = lambda request: "long " * 4000 if request.prompt == "1000" else "short"
    for _ in range(2):
        assert peak_mb(lambda: job.run(rows, max_output_tokens=8192)) < 150
    assert list(map(len, job.column("llm_text"))) == [5] * 1000 + [20_000] * 10_000
    assert len(job.billed) == 1001


def test_rows_with_no_vector_are_written_a_few_at_a_time(job):
    rows, options = [{"text": "a"}, *[{"text": None}] * 8000], {"model": "openai:text-embedding-3-large", "embed": True}
    assert peak_mb(lambda: job.run(rows, base_url=job.sim.url, **options)) < 100
