"""The real model, served as a user would serve it."""

import json
import subprocess
import sys

import openai
import pytest
import requests
from uv import find_uv_bin

from support.servers import ANYCARD, ROOT, free_port, serving, user_env

KEY = "a-key-for-this-test"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}


class TestMakeServe:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(tmp_path_factory):
        port, log = free_port(), tmp_path_factory.mktemp("serve") / "log"
        command, env = ["make", "serve", f"PORT={port}"], user_env(VLLM_API_KEY=KEY)
        with serving(command, port, log, cwd=ROOT, env=env) as url:
            yield url, log

    def test_the_smoke_suite_passes(self, served):
        command, env = [ROOT / "scripts/smoke.sh", served[0]], user_env(VLLM_API_KEY=KEY)
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout

    def test_the_openai_client_completes_chats_and_streams(self, served):
        client = openai.OpenAI(base_url=f"{served[0]}/v1", api_key=KEY)
        model = client.models.list().data[0].id
        assert "Paris" in client.completions.create(model=model, **PROMPT).choices[0].text
        asked = {"model": model, "messages": QUESTION, "temperature": 0, "max_tokens": 16}
        answer = client.chat.completions.create(**asked).choices[0].message.content
        assert "Paris" in answer
        chunks = client.chat.completions.create(**asked, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer

    def test_sampling_options_work_with_no_compiler(self, served):
        client = openai.OpenAI(base_url=f"{served[0]}/v1", api_key=KEY)
        answer = client.completions.create(
            **PROMPT | {"model": client.models.list().data[0].id, "temperature": 0.7},
            top_p=0.9,
            seed=1,
            presence_penalty=0.5,
            logit_bias={"5": -10},
            extra_body={"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1},
        )
        assert answer.usage.completion_tokens == PROMPT["max_tokens"]

    def test_bench_times_it_and_finds_its_card_and_weights(self, served):
        lengths = ["--prompt-tokens=16", "--output-tokens=12", "--concurrency=1,2", "--waves=1"]
        command = [ANYCARD, "bench", served[0], "--json", *lengths]
        report = json.loads(subprocess.check_output(command, env=user_env(VLLM_API_KEY=KEY)))
        counts = [(level["prompt_tokens"], level["output_tokens"]) for level in report["levels"]]
        assert counts == [(16, 12), (16, 12)]
        assert (report["card"], report["bandwidth_source"]) == ("cpu", "measured")
        # 315M weights that the profile rounds to 4 bits at load, and a tied head of 47M in 16.
        assert report["step_bytes"] == pytest.approx(315e6 * 4.125 / 8 + 47.2e6 * 2, rel=0.01)

    def test_the_log_shows_the_first_answer_and_never_the_key(self, served):
        log = served[1].read_text()
        assert "'The capital of France is' -> ' Paris" in log
        assert KEY not in log


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_serves_outside_the_checkout(kind, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        build = [find_uv_bin(), "build", "--system-certs", "--out-dir", tmp_path, ROOT]
        subprocess.run(build, check=True)
        source = next(tmp_path.glob("*.whl"))
    elif not (ROOT / ".git").exists():
        pytest.skip("this copy of the project is not a git checkout")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", source], env=user_env(), check=True)
    port = free_port()
    command = [tmp_path / "venv/bin/anycard", "serve", f"--port={port}", "--shutdown-timeout=1"]
    with serving(command, port, tmp_path / "log", cwd=tmp_path) as url:
        answer = requests.post(f"{url}/v1/completions", json=PROMPT, timeout=300).json()
        # A client that is still listening must not hold the stop up past its limit.
        endless = PROMPT | {"max_tokens": 4000, "ignore_eos": True, "stream": True}
        stream = requests.post(f"{url}/v1/completions", json=endless, stream=True, timeout=300)
    stream.close()
    assert "Paris" in answer["choices"][0]["text"]
