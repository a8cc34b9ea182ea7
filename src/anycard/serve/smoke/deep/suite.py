"""Lists the deep checks. One that a server cannot take is skipped, with the reason and the fix."""

from collections.abc import Callable
from unittest import SkipTest

from anycard.serve.smoke.checks import TOO_LONG, Check
from anycard.serve.smoke.client import Client
from anycard.serve.smoke.deep import long_context, schemas, tools, turns
from anycard.serve.smoke.deep.chat import Chat, Refused

DeepCheck = Callable[[Chat], str | None]

SHORTEST_CONTEXT = 1024
LONGEST_CONTEXT = 1 << 24  # No model has more, and a mistyped number must not fill the memory.
# Each check and its task. The long prompt is last, because it is slow and may stop the server.
CHECKS: dict[DeepCheck, str] = {
    tools.test_whole_tool_call: "tools",
    tools.test_streamed_tool_call: "tools",
    tools.test_tool_result_is_used: "tools",
    schemas.test_whole_json_schema: "chat",
    schemas.test_streamed_json_schema: "chat",
    turns.test_turns_over_a_cached_prefix: "chat",
    turns.test_tool_calls_over_a_cached_prefix: "tools",
    long_context.test_fact_near_the_end_of_the_context: "chat",
}


def checks(max_context: int | None) -> list[Check]:
    return [_for_runner(check, task, max_context) for check, task in CHECKS.items()]


def _for_runner(check: DeepCheck, task: str, max_context: int | None) -> Check:
    def run(client: Client) -> str | None:
        chat = Chat(client, max_context)
        _skip_unless_offered(chat, task)
        try:
            return check(chat)
        except Refused as refusal:
            if refusal.status == 400 and TOO_LONG.search(refusal.said):
                raise SkipTest(
                    "a request does not fit the context. Raise --max-model-len."
                ) from None
            raise

    run.__name__ = check.__name__
    return run


def _skip_unless_offered(chat: Chat, task: str) -> None:
    context = chat.context  # This fails the check if the server is not up.
    tasks = chat.client.tasks
    if tasks and not {"completions", "chat", "tools"} & set(tasks):
        raise SkipTest(f"the server does {', '.join(tasks)}, and this check needs a chat model")
    if context and context < SHORTEST_CONTEXT:
        raise SkipTest(
            f"a context of {context} tokens is too short. "
            f"Raise --max-model-len to {SHORTEST_CONTEXT} or more."
        )
    if context and context > LONGEST_CONTEXT:
        raise SkipTest(f"the server claims a context of {context:,} tokens. Give --max-context.")
    if task in tasks:
        return
    if "chat" not in tasks:
        raise SkipTest("the server does not chat. Give the model a template with --chat-template.")
    raise SkipTest(
        "the server takes no tools. If the model knows them, start it with "
        "--enable-auto-tool-choice and --tool-call-parser."
    )
