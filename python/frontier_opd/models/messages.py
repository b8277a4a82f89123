"""From an episode to the messages of a conversation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..loop import Context

Message = Mapping[str, Any]
"""A `role` and its `content`, as a chat template takes them."""


def chat(
    context: Context[Any],
    system: str | None = None,
    *,
    role: str = "user",
    parse: Callable[[str], Message] | None = None,
) -> list[Message]:
    """Return the episode as a conversation: the user says each observation, and the assistant each response.

    Args:
        context: The episode so far. Its observations are shown as `str(observation)`.
        system: The system message, if there is to be one.
        role: Who says the observations after the first. Give "tool" if all of them are the results of tools.
        parse: From a response's text to the assistant's message, such as `{"content": "", "tool_calls": [...]}`. The
            observation after a message with `tool_calls` is the result of its first call, and has the role "tool".
    """
    messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    speaker = {"role": "user"}
    for turn in context.history:
        text = turn.response.fields.get("text", turn.response.action)
        said = {"content": text} if parse is None else parse(text)
        messages.append({**speaker, "content": str(turn.observation)})
        messages.append({"role": "assistant", **said})
        speaker = _tool_of(said["tool_calls"][0]) if said.get("tool_calls") else {"role": role}
    return [*messages, {**speaker, "content": str(context.observation)}]


def _tool_of(call: Mapping[str, Any]) -> dict[str, str]:
    """Return the keys by which templates tie a result to its call."""
    keys = {"role": "tool", "name": call.get("function", call).get("name"), "tool_call_id": call.get("id")}
    return {key: value for key, value in keys.items() if value is not None}
