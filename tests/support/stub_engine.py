"""Stands in for `vllm serve --uds`, so that the router's own behaviour is tested in milliseconds.

A model's folder may hold `stub.json`, which says how its engine misbehaves. A request's last message
says what to answer. All that happens is appended to the file that STUB_EVENTS names.
"""

import json
import os
import select
import socketserver
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

CONTEXT = 1000
USAGE = {"prompt_tokens": 7, "completion_tokens": 3}
METRICS = """\
# HELP vllm:generation_tokens_total Tokens.
# TYPE vllm:generation_tokens_total counter
vllm:generation_tokens_total{engine="0"} 3.0
# TYPE process_open_fds gauge
process_open_fds 12345.0
"""


def option(name):
    return (
        next((w.partition("=")[2] for w in sys.argv if w.startswith(f"--{name}=")), None)
        or (sys.argv[sys.argv.index(f"--{name}") + 1])
    )


def note(what, **facts):
    with Path(os.environ["STUB_EVENTS"]).open("a") as events:
        events.write(
            json.dumps({"what": what, "model": option("served-model-name"), **facts}) + "\n"
        )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    has_lost_its_core = False

    def log_message(self, *_):
        pass

    def answer(self, body, status=200, kind="application/json"):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if self.path == "/metrics":
            self.answer(METRICS, kind="text/plain")
        else:
            self.answer(
                {"data": [{"max_model_len": CONTEXT}]}, 503 if self.has_lost_its_core else 200
            )

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_json = self.headers.get("content-type") == "application/json"
        request = json.loads(raw) if is_json else {"form": raw.decode(errors="replace")}
        note(self.path, request=request, headers=dict(self.headers))
        if self.has_lost_its_core:
            self.answer({"error": {"message": "EngineDeadError"}}, 500)
        elif self.path == "/anycard/wake" and faults().get("wakes_wrong"):
            self.answer({}, 500)
        elif self.path == faults().get("lacks"):
            self.answer({"detail": "Not Found"}, 404)
        elif self.path == "/v1/embeddings":
            texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
            self.answer({"data": [{"embedding": [3, 4, 12]} for _ in texts], "usage": USAGE})
        elif "messages" in request or "prompt" in request:
            self.generate(request)
        else:
            self.answer({})

    def generate(self, request):
        asked = str(request.get("prompt") or request["messages"][-1]["content"])
        deltas = (
            json.loads(asked)
            if asked.startswith('[{"')
            else [{"content": "Hel"}, {"content": "lo"}]
        )
        if asked == "refuse":
            self.answer({"error": {"message": "That is too long.", "code": 400}}, 400)
            return
        if asked == "lose your core":
            Handler.has_lost_its_core = True
        if asked == "hold" and not request.get("stream") and not self.held():
            return
        if not request.get("stream"):
            message = {"content": option("served-model-name")} | (
                deltas[0] if "tools" in request else {}
            )
            self.answer(
                {"choices": [{"message": message, "finish_reason": "stop"}], "usage": USAGE}
            )
            return
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for delta in deltas:
            said = {"text": delta["content"]} if "prompt" in request else {"delta": delta}
            self.event(json.dumps({"choices": [said]}))
        if asked == "hold" and not self.held():
            return
        self.event(json.dumps({"choices": [{"delta": {}, "finish_reason": "stop"}]}))
        self.event(json.dumps({"choices": [], "usage": USAGE}))
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def event(self, text):
        data = f"data: {text}\n\n".encode()
        for part in (data[:9], data[9:]):  # A reader must not count on whole lines.
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))

    def held(self):
        """Waits for the test's go-ahead. False if the client leaves first."""
        while not Path(os.environ["STUB_EVENTS"]).with_name("go").exists():
            if select.select([self.connection], [], [], 0.01)[0]:
                note("aborted")
                return False
        return True


def faults():
    file = Path(sys.argv[2], "stub.json")
    return json.loads(file.read_text()) if file.exists() else {}


def beat():
    with Path(os.environ["ANYCARD_HEARTBEAT"]).open("wb", buffering=0) as pipe:
        while True:
            pipe.write(b"1\n")
            time.sleep(0.3)


def main():
    worker = subprocess.Popen(["sleep", "600"])  # It outlives us, as a real worker can.
    note("start", arguments=sys.argv[1:], env=dict(os.environ), pid=os.getpid(), worker=worker.pid)
    time.sleep(faults().get("load_s", 0))
    if faults().get("fails_with", "--nothing") in (*sys.argv, "anything"):
        sys.exit(faults()["log"])
    threading.Thread(target=beat, daemon=True).start()
    socketserver.ThreadingUnixStreamServer.request_queue_size = 128
    socketserver.ThreadingUnixStreamServer(option("uds"), Handler).serve_forever()


if __name__ == "__main__":
    main()
