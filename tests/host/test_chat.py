"""`anycard chat`, in a pipe and on a terminal, with a server that echoes."""

import io
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pyte
import pytest

from anycard import cli
from anycard.chat import display, finding, thoughts
from anycard.chat.client import Delta
from anycard.checkpoint import library
from anycard.serve import clients
from anycard.serve.servers import foreground, remembered
from support.echo_server import EchoServer, own_places
from support.servers import ROOT, free_port
from support.terminal import CTRL_C, CTRL_D, ENTER, LEFT, UP, Chat, pasted

COMMAND = [sys.executable, "-m", "anycard", "chat"]
ESCAPES = "\x1b]52;c;aGk=\x07\x1b[2J\x9b1m\rover\x08"


@pytest.fixture(autouse=True)
def env(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(library, "entries", list)
    return own_places(monkeypatch, tmp_path) | {"PYTHONPATH": str(ROOT / "src")}


@pytest.fixture
def server():
    with EchoServer().running() as running:
        yield running


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(*words, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        status = cli.main(["chat", *words] if words else ["chat", "say hi"])
        return status, *capsys.readouterr()

    return run


def test_a_prompt_gives_the_answer_and_nothing_else(chat, server):
    code = 'def f():\n\tpassword = "hunter2hunter2"  # é 世界'  # Other commands would mask it.
    assert chat("--url", server.url, "tiny-chat", "say", code) == (0, f"{code}\n", "")


def test_piped_text_comes_before_the_prompt_however_it_was_saved(env, server):
    command = [*COMMAND, "--url", f"{server.url}/v1/", "sum it up", "--system", "Be brief."]
    command += ["--temperature", "0", "--max-tokens=5", "--no-think"]
    done = subprocess.run(command, env=env, input=b"\xef\xbb\xbfa\r\nb\r\n", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"I have 2 messages.\n", b"")
    assert server.last_messages == ["Be brief.", "a\nb\n\nsum it up"]
    [asked] = server.asked
    assert (asked["temperature"], asked["max_tokens"]) == (0, 5)
    assert asked["chat_template_kwargs"]["enable_thinking"] is False


@pytest.mark.parametrize(
    "deltas",
    [
        [{"reasoning": "Hm."}, {"content": "\n\n"}, {"content": "Paris.\n"}],
        [{"reasoning_content": "Hm.", "content": "Paris."}],
        [{"content": piece} for piece in ("<th", "ink>Hm.</", "think>\n\nPar", "is.")],
    ],
)
def test_reasoning_stays_out_of_a_pipe(chat, server, deltas):
    server.deltas = deltas
    assert chat("--url", server.url, "a question") == (0, "Paris.\n", "")


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("\n<think>a < b </thin </think>c </think>", "a < b </thin ", "c </think>"),
        ("<think>cut off <", "cut off <", ""),
        ("<thin> or <think>x</think>", "", "<thin> or <think>x</think>"),
        ("<th", "", "<th"),
    ],
)
def test_thoughts_are_found_however_the_text_is_split(seed, text, reasoning, content):
    cuts = [0, *sorted(random.Random(seed).choices(range(len(text)), k=12)), len(text)]
    pieces = [Delta(text[start:end]) for start, end in pairwise(cuts)]
    found = list(thoughts.separated(pieces))
    assert "".join(delta.reasoning for delta in found) == reasoning
    assert "".join(delta.content for delta in found) == content


def test_a_model_cannot_write_a_control_code(chat, server):
    server.deltas = [{"content": character} for character in f"{ESCAPES}\ud800"]
    assert chat("--url", server.url, "a question")[1] == "␛]52;c;aGk=␇␛[2J�1mover␈�\n"


@pytest.mark.parametrize("seed", range(10))
def test_wrapping_keeps_every_word_whole(seed):
    draw = random.Random(seed)
    words = ["x" * draw.randint(1, 14) + str(number) for number in range(60)]
    text = "".join(word + draw.choice("     \n") for word in words)
    screen, wrapper = pyte.Screen(width := draw.randint(20, 50), 100), display.Wrapper()
    pyte.Stream(screen).feed(wrapper.wrapped(text, width).replace("\n", "\r\n"))
    assert [word for line in screen.display for word in line.split()] == words


def test_fenced_code_is_not_wrapped():
    code = f"```python\n{'x = 1; ' * 9}\n```\n"
    assert (
        display.Wrapper().wrapped(code + "word " * 5, 20).startswith(code + "word " * 3 + "word\n")
    )


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("", "broke off its answer"),
        ('data: {"error": {"message": "It died.\\u001b[2J"}}\n\n', "failed: It died.␛[2J"),
        ("data: {not json\n\n", "a reply that is not the API's"),
    ],
)
def test_an_answer_that_breaks_off_is_a_failure(chat, server, ending, said):
    server.ending = ending
    status, out, err = chat("--url", server.url, "say half")
    assert (status, out) == (1, "half\n") and said in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "piped", "status", "said"),
    [
        (["tiny-chot", "hi"], b"", 2, "has no model 'tiny-chot'"),
        (["tiny-chat"], b" \n", 2, "there is nothing to ask"),
        (["tiny-chat"], "hi".encode("utf-16"), 2, "not UTF-8 text"),
        (["tiny-chat"], b"x" * (17 << 20), 2, "over 16 MiB"),
        (["tiny-chat"], b"word " * 5000, 1, "does not fit in the model's context"),
        (["tiny-chat", "hi", "--temperature", "nan"], b"", 2, "temperature cannot be 'nan'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_one_line(chat, server, words, piped, status, said):
    found, out, err = chat("--url", server.url, *words, piped=piped)
    assert (found, out, err.count("\n")) == (status, "", 1) and said in err


def test_a_server_that_is_not_there(chat):
    status, _, err = chat("--url", f"127.0.0.1:{free_port()}", "a question")
    assert status == 2 and "Connection refused" in err


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "OPENAI_API_KEY"])
def test_the_key_comes_from_the_usual_variables(chat, server, monkeypatch, variable):
    server.key = "the-servers-key"
    assert "wants a key" in chat("--url", server.url, "say hi")[2]
    monkeypatch.setenv(variable, server.key)
    assert chat("--url", server.url, "say hi") == (0, "hi\n", "")


def test_with_both_keys_ours_stays_on_this_machine():
    env = {"VLLM_API_KEY": "ours", "OPENAI_API_KEY": "theirs"}
    urls = ("http://localhost:8000", "https://example.invalid")
    assert [clients.key_for(url, env) for url in urls] == ["ours", "theirs"]


def test_it_finds_a_server_by_any_of_its_names_and_prefers_it_to_a_router(chat, server):
    server.record("mine")
    assert chat() == (0, "hi\n", "")
    with EchoServer(models=("org/Tiny-Chat", "org/Other.1")).running() as router:
        router.record("router", is_router=True, model="", served_as="")
        for name in ("mine", "org/Tiny-Chat", "tiny-chat", "other.1", "other-1"):
            assert chat(name, "say hi") == (0, "hi\n", "")
        assert [asked["model"] for asked in router.asked] == ["org/Other.1"] * 2
        assert "Name one, or a model: mine, router" in chat()[2]
        assert "Name one: org/Tiny-Chat, org/Other.1" in chat("router", "hi")[2]


def test_it_finds_a_serve_in_the_foreground_while_that_lasts(chat, server):
    with foreground.listed(server.url):
        assert chat() == chat("tiny-chat", "say hi") == (0, "hi\n", "")
        [file] = Path("state/anycard/foreground").iterdir()
    file.write_text(server.url)  # As a killed one leaves it.
    assert "no server is up" in chat()[2]


def test_it_waits_for_a_serve_that_is_still_starting(chat, server, monkeypatch):
    answers = [None, None, 200]
    monkeypatch.setattr(finding.running, "status_at", lambda _: answers.pop(0))
    with foreground.listed(server.url):
        status, out, err = chat("tiny-chat", "say hi")
    assert (status, out, answers) == (0, "hi\n", []) and "which is starting" in err


@pytest.mark.parametrize(
    ("name", "is_here", "commands"),
    [
        ("tiny-chat", True, ["router --detach"]),
        ("org/Tiny-Chat", False, ["pull org/Tiny-Chat", "router --detach"]),
        ("smollm2-360m", False, ["up smollm2-360m"]),
        ("mine", False, ["up mine"]),
        ("./folder", False, ["up ./folder"]),
        ("tiny-chot", True, []),
    ],
)
def test_with_no_server_it_starts_one(chat, server, monkeypatch, name, is_here, commands):
    entry = library.Entry("org/Tiny-Chat", Path(), 1, 0, "hub", None)
    entries, ran = [entry] if is_here else [], []
    remembered.keep(remembered.Settings("mine", "org/Tiny-Chat", [], "/", False, []))

    def run(*words):
        ran.append(" ".join(words))
        if words[0] == "pull":
            entries.append(entry)
        else:
            server.record(words[0], is_router=words[0] == "router")

    monkeypatch.setattr(finding, "_run", run)
    monkeypatch.setattr(library, "entries", entries.copy)
    status, out, err = chat(name, "say hi")
    assert ran == commands
    if commands:
        assert (status, out) == (0, "hi\n") and f"starts `anycard {commands[-1]}`" in err
    else:
        assert status == 2 and "Did you mean 'tiny-chat'?" in err


def test_a_conversation_on_a_terminal(env, server):
    with Chat([*COMMAND, "--url", server.url], env) as chat:
        assert chat.send(f"helo{LEFT}l") == ">>> hello\nI have 1 messages."
        assert chat.send(UP).endswith("I have 3 messages.")
        chat.send(pasted("one\r\n  two\r\n") + "three")
        chat.send(f'"""four{ENTER}{ENTER}five"""')
        chat.send(f"six\x1b{ENTER}seven")
        chat.send("/etc/hosts is empty")
        asked = ["one\n  two\nthree", "four\n\nfive", "six\nseven", "/etc/hosts is empty"]
        assert server.last_messages[::2] == ["hello", "hello", *asked]

        chat.type(f"go on for ever{ENTER}")
        chat.until("and on and on")
        chat.type(CTRL_C)
        assert server.hung_up.wait(30)
        chat.send("and now?")
        assert server.last_messages[-2].startswith("and on and on")
        assert chat.send("/retry").endswith("I have 15 messages.")

        assert "Did you mean '/clear'?" in chat.send("/claer")
        assert "cannot be 'hot'" in chat.send("/set temperature hot")
        for command in ("/clear", "/set parameter num_predict 9", '/set system """Be brief."""'):
            chat.send(command)
        server.deltas = [{"reasoning": "Hm."}, {"content": f"Paris. {ESCAPES}"}]
        assert chat.send("where?").startswith(">>> where?\nHm.\n\nParis. ␛]52")
        assert b"\x1b[2mHm.\x1b[0m" in chat.raw and b"\x1b]52" not in chat.raw
        assert (server.last_messages, server.asked[-1]["max_tokens"]) == (
            ["Be brief.", "where?"],
            9,
        )

        chat.type(CTRL_C)
        chat.until("Ctrl-D or /bye leaves.")
        chat.ready()
        chat.type(CTRL_D)
        assert chat.wait() == 0 and chat.is_restored


@pytest.mark.parametrize("tells_context", [True, False])
def test_old_turns_are_dropped_when_the_context_is_full(env, server, tells_context):
    server.context, server.tells_context = 150, tells_context
    with Chat([*COMMAND, "--url", server.url, "--system", "Be brief."], env) as chat:
        said = [chat.send(f"turn {number} " + "abc " * 20) for number in range(6)]
        assert all("I have" in text for text in said)
        assert "the context is full" not in said[1] and "the context is full" in "".join(said)
        assert (len(server.asked) == 6) == tells_context  # Told, it never has to ask twice.
        system, oldest, *_ = kept = server.last_messages
        assert system == "Be brief." and not oldest.startswith("turn 0") and len(kept) > 2

        assert "does not fit" in chat.send(pasted("abc " * 200))
        chat.send("short")
        assert server.last_messages[-3].startswith("turn 5")
        chat.type(f"/bye{ENTER}")
        assert chat.wait() == 0
