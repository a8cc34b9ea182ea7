"""A chat server in vLLM's shape, whose model reads its prompt, and which can be broken in many ways.

A token is a word. Like vLLM, it caches whole blocks of a prompt and refuses one that is too long.
"""

import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

KEY = "s3cret-key-of-the-chat-server"
PERSON = {"first_name": "Anna", "age_in_years": 34, "has_a_pet": True, "record_kind": "person-v1"}
LINES = [{"fruit_name": "apple", "how_many": 3}, {"fruit_name": "pear", "how_many": 7}]


@dataclass
class Turn:
    """One request and its reply, which a fault may change before it is sent."""

    asked: dict
    prompt_tokens: int
    cached: int
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    finish_reason: str | None = "stop"
    status: int = 200

    @property
    def streams(self):
        return bool(self.asked.get("stream"))


@dataclass
class ChatServer:
    context: int = 4096
    block: int = 16
    caches: bool = True  # What /metrics claims.
    hits: bool = True
    tells: tuple = ("context", "usage", "metrics")  # Also "details" and "tokenize".
    refuses: tuple = ()  # Of "tools", "response_format" and "messages".
    uncounted: int = 0  # Tokens of the template that /tokenize leaves out.
    thinks: int = 0  # Tokens of reasoning before each answer.
    parses_thoughts: bool = True
    other_traffic: int = 0  # Cached tokens of other clients, during each request.
    reads: object = None  # Changes the words of a prompt that the model sees.
    spoil: object = None  # Changes a Turn.
    spoil_stream: object = None  # Changes the list of a stream's deltas.
    turns: list = field(default_factory=list)
    _blocks: set = field(default_factory=set)
    _counts: dict = field(default_factory=lambda: {"queries": 0, "hits": 0})

    def get(self, path):
        if path == "/v1/models":
            told = {"max_model_len": self.context} if "context" in self.tells else {}
            return 200, {"data": [{"id": "m", **told}]}
        if path != "/metrics" or "metrics" not in self.tells:
            return 404, "Not Found"
        lines = [
            f'vllm:cache_config_info{{block_size="{self.block}",hash_block_size="None",'
            f'enable_prefix_caching="{self.caches}"}} 1.0'
        ]
        for name, count in self._counts.items():
            lines.append(f'vllm:prefix_cache_{name}_total{{engine="0"}} {count:e}')
        return 200, "\n".join(lines)

    def post(self, path, asked):
        if path == "/tokenize" and "tokenize" in self.tells:
            return 200, {"count": len(_words(asked)) - self.uncounted}
        if path == "/v1/completions":
            return 200, {"choices": [{"text": " Paris."}]}
        if path != "/v1/chat/completions":
            return 404, "Not Found"
        for name in self.refuses:
            if name in asked:
                return 400, f"{name} is not supported"
        if "image_url" in str(asked):
            return 400, "not multimodal"
        words = _words(asked)
        if len(words) + asked["max_tokens"] > self.context:
            return 400, f"This model's maximum context length is {self.context} tokens."
        words = self.reads(words) if self.reads else words
        turn = Turn(asked, len(words), self._look_up(words))
        _answer(turn, " ".join(words))
        self._think(turn)
        if self.spoil and asked["max_tokens"] > 1:
            self.spoil(turn)
        self.turns.append(turn)
        if turn.status != 200:
            return turn.status, turn.content
        return 200, self.stream(turn) if turn.streams else self._whole(turn)

    def _look_up(self, words):
        prefixes, prefix = [], None
        for end in range(self.block, len(words), self.block):
            prefix = hash((prefix, *words[end - self.block : end]))
            prefixes.append(prefix)
        cached = self.block * len(self._blocks.intersection(prefixes))
        if self.caches:
            if self.hits:
                self._blocks.update(prefixes)
            self._counts["queries"] += len(words) + self.other_traffic
            self._counts["hits"] += cached + self.other_traffic
        return cached

    def _think(self, turn):
        if not self.thinks:
            return
        is_cut_off = self.thinks + 20 > turn.asked["max_tokens"]
        thought = " ".join(f"step{n}" for n in range(min(self.thinks, turn.asked["max_tokens"])))
        if not self.parses_thoughts and "response_format" in turn.asked:
            return  # With no reasoning parser, the grammar holds from the first token.
        if is_cut_off:
            turn.content, turn.calls, turn.finish_reason = "", [], "length"
        if self.parses_thoughts:
            turn.reasoning = thought
        else:
            turn.content = f"<think>{thought}{'' if is_cut_off else '</think>'}{turn.content}"

    def _whole(self, turn):
        message = {"content": turn.content, "reasoning": turn.reasoning, "tool_calls": turn.calls}
        usage = {"prompt_tokens": turn.prompt_tokens} if "usage" in self.tells else {}
        if "details" in self.tells:
            usage["prompt_tokens_details"] = {"cached_tokens": turn.cached}
        choice = {"message": message, "finish_reason": turn.finish_reason}
        return {"choices": [choice], "usage": usage}

    def stream(self, turn):
        deltas = [{"reasoning": turn.reasoning}]
        deltas += [{"content": piece} for piece in _pieces(turn.content)]
        for index, call in enumerate(turn.calls):
            opening = {**call, "index": index, "function": {"name": call["function"]["name"]}}
            deltas.append({"tool_calls": [opening]})
            for piece in _pieces(call["function"]["arguments"]):
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        if self.spoil_stream and turn.calls:
            deltas = self.spoil_stream(deltas)
        choices = [{"delta": delta} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": turn.finish_reason})
        events = [json.dumps({"choices": [choice]}) for choice in choices]
        return "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))

    def handler(self):
        server = self

        class Handler(BaseHTTPRequestHandler):
            def reply(self, status, body):
                if not status:
                    return  # The connection closes, as when the engine dies.
                self.send_response(status)
                self.end_headers()
                self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

            def do_GET(self):
                self.reply(*server.get(self.path))

            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                is_json = "json" in self.headers["Content-Type"]
                self.reply(*server.post(self.path, json.loads(body) if is_json else {}))

        return Handler


def _words(asked):
    tools = json.dumps(asked.get("tools", ""))
    turns = (f"<{message['role']}> {message['content']}" for message in asked["messages"])
    return f"{tools} {' '.join(turns)}".split()


def _pieces(text):
    return re.findall(r".{1,3}", text, re.DOTALL)


def _answer(turn, prompt):
    """What a sound model says, knowing only `prompt`."""
    last = prompt.rpartition("<user>")[2]
    if "response_format" in turn.asked:
        turn.content = json.dumps(PERSON if "Anna" in last else {"order_lines": LINES})
    elif room := re.search(r'<tool> .*"room_number": (\d+)', last):
        turn.content = f"Your room is {room[1]}."
    elif "<assistant>" not in last and (trip := re.search(r"hotel in (.+) for (\d+) n", last)):
        arguments = json.dumps({"city": trip[1], "nights": int(trip[2])})
        function = {"name": "book_hotel", "arguments": arguments}
        turn.calls = [{"id": "call-1", "type": "function", "function": function}]
        turn.finish_reason = "tool_calls"
    elif (subject := re.search(r"What is the ([\w ]+)\?", last)) and (
        fact := re.search(rf"the {subject[1]} is (\w+)", prompt)
    ):
        # The wording depends on the cache, as it may through rounding.
        turn.content = f"It is {fact[1]}." if turn.cached else f"The {subject[1]} is {fact[1]}."
    else:
        turn.content = "I do not know."
