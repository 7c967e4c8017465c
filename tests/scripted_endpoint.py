"""An OpenAI-compatible server on loopback, whose answers are written beforehand."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def completion(text, usage=(1000, 100), finish="stop"):
    body = {"choices": [{"message": {"content": text}, "finish_reason": finish}]}
    if usage:
        body["usage"] = dict(zip(("prompt_tokens", "completion_tokens"), usage))
    return 200, body


def answer(code, **more):
    return completion(f"Here it is.\n```python\n{code}\n```\nGood luck.", **more)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append({**body, "key": self.headers["authorization"]})
        step = self.server.script.pop(0) if self.server.script else (418, "the script has ended")
        if callable(step):
            step = step()
        if step is None:  # hang up
            return
        status, said = step if self.path == "/v1/chat/completions" else (404, "no such path")
        if isinstance(said, dict) and "usage" in said and "max_tokens" in body:
            tokens = min(said["usage"]["completion_tokens"], body["max_tokens"])
            said = {**said, "usage": {**said["usage"], "completion_tokens": tokens}}
        data = (said if isinstance(said, str) else json.dumps(said)).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests = [], []

    @property
    def prompts(self):
        return [request["messages"][-1]["content"] for request in self.requests]


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("openai")
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    with Server() as running:
        thread = threading.Thread(target=running.serve_forever, args=(0.005,))
        thread.start()
        yield running
        running.shutdown()
        thread.join()
