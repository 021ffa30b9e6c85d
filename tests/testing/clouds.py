"""Bare HTTP clients for the hosts whose files are in the user's bucket."""

import json

import httpx

from .vendors import jsonl


class Cloud:
    root = ""

    def __init__(self, sim, model=None, *, key=None):
        self.sim, self.name, self.files = sim, model or self.name, 0
        self.http = httpx.Client(
            base_url=sim.base_url(f"{self.host}:x") + self.root,
            headers={"authorization": f"Bearer {key or sim.api_key}"},
            transport=sim.transport,
        )

    def put(self, lines):
        self.files += 1
        self.sim.storage.pipe_file(f"bucket/in-{self.files}.jsonl", jsonl(lines))
        return f"{self.scheme}://bucket/in-{self.files}.jsonl"

    def create(self, bodies=None, **order):
        bodies = bodies or [self.body(f"prompt {n}") for n in range(4)]
        uri = self.put(self.line(f"r{n:010}", body) for n, body in enumerate(bodies))
        return self.http.post(self.jobs, json=self.order(uri) | order)

    def submit(self, bodies=None, **order):
        return self.create(bodies, **order).raise_for_status().json()[self.id_field].rpartition("/")[2]

    def status(self, job_id):
        return self.http.get(f"{self.jobs}/{job_id}").raise_for_status().json()

    def result_files(self):
        return [path for path in self.sim.storage.find("bucket/out") if "manifest" not in path]

    def run(self, bodies=None, **order):
        self.status(self.submit(bodies, **order))
        return self.lines()

    def lines(self):
        content = b"".join(map(self.sim.storage.cat_file, self.result_files()))
        return [json.loads(line) for line in content.splitlines()]


def claude_body(version, prompt):
    return {"anthropic_version": version, "max_tokens": 64, "messages": [{"role": "user", "content": prompt}]}


class Bedrock(Cloud):
    host, scheme, name = "bedrock", "s3", "us.anthropic.claude-haiku-5-5"
    jobs, listing, listed, id_field = (
        "/model-invocation-job",
        "/model-invocation-jobs",
        "invocationJobSummaries",
        "jobArn",
    )
    stop, state = "/stop", "status"

    def body(self, prompt):
        return claude_body("bedrock-2023-05-31", prompt)

    def line(self, row_id, body):
        return {"recordId": row_id, "modelInput": body}

    def order(self, uri):
        return {
            "jobName": "a-job",
            "roleArn": "arn:aws:iam::123456789012:role/batch",
            "modelId": self.name,
            "inputDataConfig": {"s3InputDataConfig": {"s3Uri": uri}},
            "outputDataConfig": {"s3OutputDataConfig": {"s3Uri": "s3://bucket/out/"}},
        }


class Vertex(Cloud):
    host, scheme, name, publisher = "vertex", "gs", "gemini-3.8-flash", "google"
    root = "/v1/projects/p/locations/us-east5"
    jobs, listing, listed, id_field = "/batchPredictionJobs", "/batchPredictionJobs", "batchPredictionJobs", "name"
    stop, state = ":cancel", "state"

    def body(self, prompt):
        return {"contents": [{"role": "user", "parts": [{"text": prompt}]}]}

    def line(self, row_id, body):
        return {"key": row_id, "request": body if "content" in body else {"labels": {"deuz_id": row_id}} | body}

    def order(self, uri):
        return {
            "displayName": "a-job",
            "model": f"publishers/{self.publisher}/models/{self.name}",
            "inputConfig": {"instancesFormat": "jsonl", "gcsSource": {"uris": [uri]}},
            "outputConfig": {"predictionsFormat": "jsonl", "gcsDestination": {"outputUriPrefix": "gs://bucket/out"}},
        }


class VertexClaude(Vertex):
    name, publisher = "claude-haiku-4-5@20251001", "anthropic"

    def body(self, prompt):
        return claude_body("vertex-2023-10-16", prompt)

    def line(self, row_id, body):
        return {"custom_id": row_id, "request": body}
