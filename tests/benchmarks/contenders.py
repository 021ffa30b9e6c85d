"""Ways to do the job, each measured in a fresh process: `python -m tests.benchmarks.contenders NAME JSON`.

Each first does ten rows unmeasured, so that no import is counted, however lazy.
"""

import io
import json
import logging
import os
import sys
import time
from base64 import b64decode
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

from tests.benchmarks import tables

KEY = "simulated-key"
PROMPT = "Classify this ticket:\n{{ row.subject }}\n{{ row.body }}"
CAP = 1024
QUERY = "SELECT * FROM tickets"
SCHEMAS = {"flat": tables.Ticket, "nested": tables.Nested, None: None}


def _options(job):
    from deuz_airflow import SqlSource

    source = SqlSource(job.source, QUERY) if job.source.startswith("sqlite:") else job.source
    given = {"source": source, "output_path": job.output, "model": job.model, "prompt": PROMPT}
    return given | {"output_schema": SCHEMAS[job.schema], **_cap(job), **job.options}


def _cap(job):
    return {} if job.options.get("embed") else {"max_output_tokens": CAP}


def run_table(job):
    import deuz_airflow

    return deuz_airflow.run_table(**_options(job), api_key=KEY, base_url=job.url).succeeded


def operator(job):
    """A whole DAG run in this process, deferral included."""
    from deuz_airflow import DeuzBatchOperator, SqlSource
    from tests.support.airflow_dags import new_dag, run_in_process

    os.environ["AIRFLOW_CONN_DEUZ_DEFAULT"] = json.dumps({"conn_type": "deuz", "host": job.url, "password": KEY})
    options = _options(job)
    if isinstance(options["source"], SqlSource):
        os.environ["AIRFLOW_CONN_TICKETS"] = json.dumps(
            {"conn_type": "sqlite", "host": job.source[len("sqlite:///") :]}
        )
        options["source"] = SqlSource("tickets", options["source"].sql)
    with new_dag() as dag:
        DeuzBatchOperator(task_id="classify", **options)
    return run_in_process(dag).succeeded().xcom("classify")["rows_by_status"]["succeeded"]


def _deuz(*arguments):
    from deuz_airflow.cli import main

    sys.argv = ["deuz", *arguments]
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main()
    return printed.getvalue()


def cli(job):
    options = {"model": job.model, "prompt": PROMPT, **_cap(job), "base_url": job.url, **job.options}
    if (command := "embed" if options.pop("embed", False) else "run") == "run":
        options.setdefault("output_schema", f"{tables.__name__}:{SCHEMAS[job.schema].__name__}")
    options |= {name: json.dumps(value) for name, value in options.items() if isinstance(value, dict)}
    options |= {"query": QUERY} if job.source.startswith("sqlite:") else {}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    os.environ["OPENAI_API_KEY"] = KEY
    return json.loads(_deuz(command, job.source, job.output, "--json", *flags))["rows_by_status"]["succeeded"]


def _prompts(frame):
    return ("Classify this ticket:\n" + frame["subject"] + "\n" + frame["body"]).tolist()


def client(job):
    import pandas as pd

    from deuz_airflow import BatchClient, BatchRequest, Budget

    budget = Budget("benchmark", usd=job.options["budget_usd"]) if job.options else None
    api, prompts = (
        BatchClient(job.model, api_key=KEY, base_url=job.url, budget=budget),
        _prompts(pd.read_parquet(job.source)),
    )
    succeeded = 0
    for first in range(0, len(prompts), 50_000):
        requests = [
            BatchRequest(id=f"r{n}", prompt=prompt, output_schema=SCHEMAS[job.schema], max_output_tokens=CAP)
            for n, prompt in enumerate(prompts[first : first + 50_000])
        ]
        batch = api.submit(requests)
        api.wait(batch)
        succeeded += sum(result.status == "succeeded" for result in api.results(batch))
    return succeeded


def _join_and_write(job, frame, answers):
    import pandas as pd

    joined = frame.join(pd.DataFrame(answers).set_index("index"))
    joined["cost_usd"] = (joined["input_tokens"] * 0.05 + joined["output_tokens"] * 0.25) / 1e6
    joined.to_parquet(job.output)
    return int(joined["label"].notna().sum())


def call_llm_batch_operator(url, model, result_path, **options):
    """Airflow's own, called directly, so that it pays for no DAG run. Gives its manifest."""
    from airflow.providers.common.ai.operators.llm_batch import LLMBatchOperator

    os.environ["AIRFLOW_CONN_LLM"] = json.dumps({"conn_type": "pydanticai", "host": url, "password": KEY})
    task = LLMBatchOperator(
        task_id="classify",
        result_path=f"file://{result_path}",
        llm_conn_id="llm",
        model_id=model.replace("-chat", ""),
        do_xcom_push=False,
        **options,
    )
    instance = SimpleNamespace(dag_id="dag", task_id="classify", run_id="run", map_index=-1)
    return task.execute({"task_instance": instance, "ti": instance})


def llm_batch_operator(job):
    import pandas as pd

    frame = pd.read_parquet(job.source)
    options = {"requests": _prompts(frame), "output_type": tables.Ticket, "max_tokens": CAP}
    manifest = call_llm_batch_operator(job.url, job.model, f"{job.output}.results", **options)
    with Path(manifest["result_uri"].removeprefix("file://")).open() as lines:
        answers = [{"index": row["index"], **row["output"], **row["usage"]} for row in map(json.loads, lines)]
    return _join_and_write(job, frame, answers)


def sdk_script(job):
    """What one writes in an hour on the vendor's SDK, with no recovery."""
    import pandas as pd

    frame = pd.read_parquet(job.source)
    schema = tables.Ticket.model_json_schema() | {"additionalProperties": False}
    ask = _ask_anthropic if job.model.startswith("anthropic") else _ask_openai
    answers = [
        {
            "index": int(index),
            **tables.Ticket.model_validate_json(text).model_dump(),
            "input_tokens": read,
            "output_tokens": written,
        }
        for index, text, read, written in ask(job, job.model.partition(":")[2], _prompts(frame), schema)
    ]
    return _join_and_write(job, frame, answers)


def _openai_batch(job, url, bodies):
    import openai

    api = openai.OpenAI(api_key=KEY, base_url=job.url)
    lines = (json.dumps({"custom_id": str(n), "method": "POST", "url": url, "body": body}) for n, body in bodies)
    upload = api.files.create(file=("requests.jsonl", "\n".join(lines).encode()), purpose="batch")
    batch = api.batches.retrieve(api.batches.create(input_file_id=upload.id, endpoint=url, completion_window="24h").id)
    return map(json.loads, api.files.content(batch.output_file_id).content.splitlines())


def embedding_script(job):
    """As `sdk_script`. A batch gives floats unless it is asked for base64, which the SDK does only for direct calls."""
    import numpy as np
    import pandas as pd

    frame, encoding = pd.read_parquet(job.source), job.options["encoding"]
    common = {"model": job.model.partition(":")[2], "encoding_format": encoding}
    bodies, rows = [(n, {**common, "input": text}) for n, text in enumerate(_prompts(frame))], []
    for first in range(0, len(bodies), 50_000):
        for line in _openai_batch(job, "/v1/embeddings", bodies[first : first + 50_000]):
            body = line["response"]["body"]
            given = body["data"][0]["embedding"]
            vector = np.array(given, "f4") if encoding == "float" else np.frombuffer(b64decode(given), "f4")
            rows.append(
                {"index": int(line["custom_id"]), "embedding": vector, "tokens": body["usage"]["prompt_tokens"]}
            )
    joined = frame.join(pd.DataFrame(rows).set_index("index"))
    joined["cost_usd"] = joined["tokens"] * 0.01 / 1e6
    joined.to_parquet(job.output)
    return int(joined["embedding"].notna().sum())


def _ask_openai(job, model, prompts, schema):
    shape = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": schema, "strict": True}}
    common = {"model": model, "max_completion_tokens": CAP, "response_format": shape}
    bodies = ({**common, "messages": [{"role": "user", "content": prompt}]} for prompt in prompts)
    for line in _openai_batch(job, "/v1/chat/completions", enumerate(bodies)):
        body = line["response"]["body"]
        usage = body["usage"]
        yield (
            line["custom_id"],
            body["choices"][0]["message"]["content"],
            usage["prompt_tokens"],
            usage["completion_tokens"],
        )


def _ask_anthropic(job, model, prompts, schema):
    import anthropic

    batches = anthropic.Anthropic(api_key=KEY, base_url=job.url).messages.batches
    common = {"model": model, "max_tokens": CAP, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    requests = [
        {"custom_id": str(n), "params": {**common, "messages": [{"role": "user", "content": prompt}]}}
        for n, prompt in enumerate(prompts)
    ]
    for line in batches.results(batches.create(requests=requests).id):
        message = line.result.message
        yield line.custom_id, message.content[-1].text, message.usage.input_tokens, message.usage.output_tokens


def report(job):
    if not Path(job.output).exists():
        run_table(job)
    _deuz("report", job.output, "--to", f"{job.output}.html")
    return Path(f"{job.output}.html").stat().st_size


def peak_mb():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1000


if __name__ == "__main__":
    logging.disable(logging.INFO)
    contender, given = globals()[sys.argv[1]], json.loads(sys.argv[2])
    contender(SimpleNamespace(**given | given["warm_up"]))
    cpu, wall = time.process_time(), time.perf_counter()
    result = contender(SimpleNamespace(**given))
    figures = {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall, "mb": peak_mb(), "result": result}
    Path(given["figures"]).write_text(json.dumps(figures))
