"""Renders a chat so that none of its text is lost, or refuses it.

Where the whole chat, as given, renders without loss, that is the result. Otherwise the same chat is tried in the other
forms that templates expect, and then with its last answer after the prompt that the model gets at inference.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from . import tools
from .contents import Parts, with_own_tags
from .errors import BadRow
from .losses import LostText, MarkedChat
from .messages import is_target
from .reasoning import END_OF_REASONING, REASONING, THINK, split_reasoning
from .sandbox import Rejected
from .template import Chat, Template
from .tokenizer import Span
from .turns import missing_stop, target_spans
from .values import Json

Rendered = tuple[str, list[Span]]

USUAL_ROLES = {"developer": "system", "ipython": "tool", "environment": "tool"}
OPEN_TAG = re.compile(r"(<[^<>\s]+>|\[[A-Z]+\])(\s*)\Z")


def usual_form(template: Template, chat: Chat) -> Chat:
    """With the reasoning where the model has it."""
    turns = [with_own_tags(turn, template.tags or THINK) for turn in chat.messages]
    other_tags = template.named_tags if template.named_tags != THINK else None
    if other_tags or (template.holds_reasoning and template.tags != THINK):
        # To its model, these tags would be part of the answer.
        turns = [THINK.apart(turn) if turn["content"].lstrip().startswith("<think>") else turn for turn in turns]
    if other_tags and template.keeps_inline and not template.holds_reasoning:
        turns = [other_tags.inline(turn) for turn in turns]
    if template.thinks_aloud:
        turns = [as_thought(turn) for turn in turns]
    chat = replace(chat, messages=turns)
    if any(isinstance(turn["content"], Parts) for turn in turns):
        with suppress(BadRow):  # Templates may trim or space each part. Any other difference is that they take none.
            apart, joined = (template.render(replace(chat, keeps_parts=keeps), len(turns)) for keeps in (True, False))
            return replace(chat, keeps_parts="".join(apart.split()) == "".join(joined.split()))
    return chat


def as_thought(turn: Json) -> Json:
    if "tool_calls" not in turn or not turn["content"] or turn.get(REASONING[0]):
        return turn
    return turn | dict.fromkeys(REASONING, turn["content"]) | {"content": ""}


def reasoning_places(template: Template, turns: list[Json], last: int) -> list[list[Json]]:
    answer, tags = turns[last], template.tags
    if not tags or bool(answer.get(REASONING[0])) == (tags.closing.strip() in answer["content"]):
        return [turns]
    if not answer.get(REASONING[0]):
        return [turns, [tags.apart(turn) for turn in turns]]
    only_last = [*turns[:last], tags.inline(answer), *turns[last + 1 :]]
    every = [tags.inline(turn) for turn in turns] if template.keeps_inline else only_last
    return [turns, only_last] if every == only_last else [turns, every, only_last]


def forms(template: Template, chat: Chat, last: int) -> Iterator[Chat]:
    """The usual one first."""
    chat = usual_form(template, chat)
    roles = (False, True)[: 1 + any(turn["role"] in USUAL_ROLES for turn in chat.messages)]
    calls = (False, True)[: 1 + any("tool_calls" in turn for turn in chat.messages)]
    places = reasoning_places(template, chat.messages, last)
    for renamed, turns, no_content, as_text in product(roles, places, calls, calls):
        messages = [dict(turn) for turn in turns]
        for turn in messages:
            turn["role"] = USUAL_ROLES.get(turn["role"], turn["role"]) if renamed else turn["role"]
            if "tool_calls" in turn:
                turn["tool_calls"] = [tools.with_arguments(call, as_text) for call in turn["tool_calls"]]
        yield replace(chat, messages=messages, blank=None if no_content else "")


def require_room_to_reason(prompt: str) -> None:
    tag = OPEN_TAG.search(prompt[-100:])
    if tag and END_OF_REASONING.fullmatch(tag.group(1)):
        raise BadRow(
            "the answer has reasoning, but the chat template's prompt rules that out; turn it on in the row's "
            "chat_template_kwargs, such as with enable_thinking"
        )


def whole(template: Template, chat: Chat, last: int) -> Rendered:
    count = len(chat.messages)
    text = template.render(chat, count)
    MarkedChat(chat, last).require(template, range(last + 1), count)
    return text, target_spans(template, chat, text, count)


def through_last_answer(template: Template, chat: Chat, last: int) -> Rendered:
    """Nothing is learned from what follows, and for its sake templates drop the answer's reasoning."""
    return whole(template, replace(chat, messages=chat.messages[: last + 1]), last)


def as_at_inference(template: Template, chat: Chat, last: int) -> Rendered:
    """For templates that drop the system prompt from an answered question, or reasoning even from the last answer."""
    turn = chat.messages[last]
    reasoning, rest = split_reasoning(turn["content"])
    chat = replace(chat, messages=[*chat.messages[:last], {**turn, "content": rest.lstrip() if reasoning else rest}])
    marked = MarkedChat(chat, last)
    marked.require(template, range(last), last, prompt=True)
    marked.require(template, range(last, last + 1), last + 1)
    prompt = template.render(chat, last, prompt=True)
    finished = template.render(chat, last + 1)
    answer = finished[slice(*target_spans(template, chat, finished, last + 1)[-1])]
    if reasoning:
        require_room_to_reason(prompt)
        tag = OPEN_TAG.search(prompt[-100:])
        if tag and reasoning.lstrip().startswith(tag.group(1)):  # The prompt has opened the reasoning.
            reasoning = reasoning.lstrip().removeprefix(tag.group(1))
            reasoning = reasoning.lstrip() if tag.group(2) else reasoning
        gap = rest[: len(rest) - len(rest.lstrip())]
        answer = reasoning + gap + split_reasoning(answer)[1].lstrip()
    text = prompt + answer
    return text, [*target_spans(template, chat, text, last, prompt=True), (len(prompt), len(text))]


def prints_python(given: Chat, form: Chat, text: str) -> bool:
    """A template that expects arguments as a string writes parsed ones with Python's quotes."""
    for before, turn in zip(given.messages, form.messages, strict=True):
        for raw, call in zip(before.get("tool_calls", ()), turn.get("tool_calls", ()), strict=True):
            was, arguments = raw["function"]["arguments"], call["function"]["arguments"]
            if isinstance(was, str) and isinstance(arguments, dict) and arguments and str(arguments) in text:
                return True
    return False


def reasons_twice(turn: Json, answer: str) -> bool:
    """A template that expects reasoning under a key of its own writes an empty block before one in the content."""
    return bool(0 < turn["content"].count("</think>") < answer.count("</think>"))


def closed(template: Template, chat: Chat, last: int, rendered: Rendered) -> Rendered:
    """With a last target that stops generation. Some templates leave that to the next turn's header, or have none."""
    text, spans = rendered
    if not template.ends_in_stop(text, spans[-1]) and last + 1 < len(chat.messages):
        with suppress(BadRow):
            text, spans = through_last_answer(template, chat, last)
    if template.ends_in_stop(text, spans[-1]) or not (stop := missing_stop(template, chat, last)):
        return text, spans
    begin, end = spans[-1]
    return text[:end] + stop, [*spans[:-1], (begin, end + len(stop))]


def render(template: Template, chat: Chat) -> Rendered:
    """The chat as text, and the spans of its targets."""
    last = max((i for i, turn in enumerate(chat.messages) if is_target(turn)), default=None)
    if last is None:
        usual = next(forms(template, chat, 0))
        return template.render(usual, len(usual.messages)), []
    ways: list[Callable[[Template, Chat, int], Rendered]] = [whole]
    ways += [through_last_answer] if last + 1 < len(chat.messages) else []
    ways += [as_at_inference] if last > 0 else []
    failures: list[BadRow] = []
    blemished: Rendered | None = None
    for form in forms(template, chat, last):
        for way in ways:
            try:
                text, spans = closed(template, form, last, way(template, form, last))
                if chat.messages[last].get(REASONING[0]) and END_OF_REASONING.search(text, *spans[-1]):
                    require_room_to_reason(text[: spans[-1][0]])
            except BadRow as failure:
                failures.append(failure)
                if not isinstance(failure, LostText):  # Only a loss is mended by the other ways.
                    break
            else:
                if not prints_python(chat, form, text) and not reasons_twice(
                    form.messages[last], text[slice(*spans[-1])]
                ):
                    return text, spans
                blemished = blemished or (text, spans)
                break
    if blemished:
        return blemished
    # The form that got furthest tells the most.
    raise next((failure for failure in reversed(failures) if not isinstance(failure, Rejected)), failures[0])
