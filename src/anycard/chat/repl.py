"""Reads messages and slash commands at a terminal."""

import re
import threading
from collections.abc import Callable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from anycard import terminal
from anycard.chat import session as sessions
from anycard.chat.client import Client, Model
from anycard.chat.session import OPTIONS, Session
from anycard.errors import AnycardError, suggest
from anycard.process import say

QUOTES = '"""'
LEAVE = ("/bye", "/exit", "/quit")
OLLAMAS_OPTIONS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
# A message may start with a path, as in "/etc/hosts is empty", which is no command.
_COMMAND = re.compile(r"(/[a-z?]*)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
HELP = f"""\
/clear             forget the conversation
/retry             answer the last question again
/system [TEXT]     set or show the system message; `none` removes it
/model [NAME]      go on with another model, or list this server's
/set [NAME VALUE]  set temperature, max_tokens and others, or list them
/think on|off      turn a reasoning model's thinking on or off
/stats on|off      show tokens and speed after each answer
/bye               leave, as Ctrl-D does

Ctrl-C stops an answer. For several lines, paste them, press Alt-Enter,
or put them between {QUOTES} and {QUOTES}. Up and Ctrl-R find earlier messages."""


class Repl:
    def __init__(self, session: Session, find: Callable[[str], tuple[Client, Model]]) -> None:
        """`find` gives the server and the model that a name means."""
        self._session, self._find = session, find
        self._commands: dict[str, Callable[[str], None]] = {
            "/clear": self._clear,
            "/retry": self._retry,
            "/system": self._system,
            "/model": self._model,
            "/load": self._model,  # As in Ollama.
            "/set": self._set,
            "/think": self._think,
            "/stats": self._stats,
            "/help": lambda _: print(HELP),
            "/?": lambda _: print(HELP),
        }
        self._last_question = ""

    def run(self) -> None:
        self._greet()
        for line in _lines([*self._commands, LEAVE[0]]):
            command = _COMMAND.fullmatch(line.strip())
            if command and command[1].lower() in LEAVE:
                return
            try:
                if command:
                    self._obey(command[1].lower(), _unquoted(command[2] or ""))
                elif question := _unquoted(line):
                    self._ask(question)
            except AnycardError as error:
                say(str(error).rstrip())
            except KeyboardInterrupt:
                pass
            print()

    def _greet(self) -> None:
        client, model = self._session.client, self._session.model
        print(f"{terminal.one_line(model.name)} at {client.endpoint.url}")
        if client.endpoint.is_router:  # It loads while the user types.
            threading.Thread(target=client.preload, args=(model.name,), daemon=True).start()

    def _ask(self, question: str) -> None:
        self._last_question = question
        self._session.ask(question)

    def _obey(self, name: str, argument: str) -> None:
        if name not in self._commands:
            fix = suggest(name, [*self._commands, *LEAVE], "/help lists them.")
            raise AnycardError(f"there is no command {name}", fix)
        self._commands[name](argument)

    def _clear(self, _: str) -> None:
        self._session.conversation.turns, self._last_question = [], ""
        print("The conversation is forgotten.")

    def _retry(self, _: str) -> None:
        if not self._last_question:
            raise AnycardError("nothing has been asked yet", "Type a message.")
        conversation = self._session.conversation
        before = conversation.turns
        was_answered = before and before[-1].question == self._last_question
        conversation.turns = earlier = before[:-1] if was_answered else before
        try:
            self._session.ask(self._last_question)
        finally:
            if conversation.turns is earlier:  # No new answer came, so the old one stays.
                conversation.turns = before

    def _system(self, text: str) -> None:
        conversation = self._session.conversation
        if text:
            conversation.system = "" if text.lower() == "none" else text
        shown = terminal.inert(conversation.system)
        print(f"The system message is: {shown}" if shown else "There is no system message.")

    def _model(self, name: str) -> None:
        session = self._session
        if name:
            session.client, session.model = self._find(name)
            self._greet()
            return
        for model in session.client.models():
            print("*" if model.name == session.model.name else " ", terminal.one_line(model.name))

    def _set(self, argument: str) -> None:
        """It also takes Ollama's spellings, such as `/set parameter num_predict 50`."""
        word, rest = _first_word(argument.removeprefix("parameter "))
        name = word.lower().replace("-", "_")
        name = OLLAMAS_OPTIONS.get(name, name)
        switches = {"think": ("/think", "on"), "nothink": ("/think", "off")}
        switches |= {"verbose": ("/stats", "on"), "quiet": ("/stats", "off")}
        if name == "system":
            self._system(_unquoted(rest))
        elif name in switches:
            self._obey(*switches[name])
        else:
            self._set_option(name, rest)

    def _set_option(self, name: str, text: str) -> None:
        options = self._session.options
        if name and name not in OPTIONS:
            fix = suggest(name, OPTIONS, f"Use one of: {', '.join(OPTIONS)}.")
            raise AnycardError(f"there is no setting '{name}'", fix)
        if text.lower() == "default":
            options.pop(name, None)
        elif text:
            options[name] = sessions.option_value(name, text)
        for shown in [name] if name else OPTIONS:
            print(shown, options.get(shown, "default"))

    def _think(self, word: str) -> None:
        self._session.thinks = _is_on(word)
        print(f"Thinking is {word.lower() or 'on'}, if the model's template has that switch.")

    def _stats(self, word: str) -> None:
        self._session.shows_statistics = _is_on(word)
        print(f"Statistics are {word.lower() or 'on'}.")


def _lines(commands: list[str]) -> Iterator[str]:
    """What the user enters, until Ctrl-D. The history is kept in memory only."""
    prompt: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=_keys(),
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),  # The answers may be going to a file.
    )
    hint = FormattedText([("fg:ansibrightblack", "Send a message (/? for help)")])
    while True:
        try:
            prompt.placeholder = lambda: "" if prompt.app.is_done else hint
            line = prompt.prompt()
        except KeyboardInterrupt:
            if not prompt.default_buffer.text:
                print("Ctrl-D or /bye leaves.")
        except EOFError:
            return
        else:
            if line.strip():
                yield line.encode(errors="replace").decode()


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send(event: KeyPressEvent) -> None:
        if _is_open(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=has_focus(DEFAULT_BUFFER))
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _is_open(text: str) -> bool:
    """Whether a message, or a command's argument, has opened its quotes and not closed them."""
    opened = re.fullmatch(rf"\s*(?:/\w+ +(?:system +)?)?{QUOTES}(.*)", text, re.DOTALL)
    return opened is not None and QUOTES not in opened[1]


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(rf"\s*{QUOTES}(.*){QUOTES}\s*", text, re.DOTALL)
    return (quoted[1] if quoted else text).strip("\n").rstrip()


def _first_word(text: str) -> tuple[str, str]:
    word, *rest = text.split(maxsplit=1) or [""]
    return word, "".join(rest)


def _is_on(word: str) -> bool:
    if word.lower() not in ("", "on", "off"):
        raise AnycardError(f"that cannot be '{word}'", "Use on or off.")
    return word.lower() != "off"
