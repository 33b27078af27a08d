"""Finds the assistant's turns in what a template writes.

Few templates mark those turns, so they are found by rendering the chat up to each one. A turn runs from the end of the
generation prompt through the token that ends it, which is just what the model will be asked to write.
"""

import re
from contextlib import suppress
from dataclasses import replace

from .contents import Parts
from .errors import BadRow, brief
from .messages import RESULT_ROLES, is_target
from .reasoning import split_reasoning, without_reasoning
from .sandbox import GENERATION_MARKS
from .template import QUESTION, RESULT, Chat, Template, any_of, shared_length
from .tokenizer import Span
from .values import Json

SENTINEL = "\ufdd2"  # No text has it, and no template trims it.
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def landmarks(turn: Json) -> list[str]:
    """Text that any template must write for this turn."""
    names = [str(call["function"]["name"]) for call in turn.get("tool_calls", ())]
    content = turn["content"]
    if isinstance(content, Parts):  # A template may trim each.
        content = content.parts[-1]["text"]
    return [*names, split_reasoning(content)[1].strip()[-20:].strip()]


def not_found(turn: Json) -> BadRow:
    return BadRow(
        f"cannot find the turn with {brief(landmarks(turn)[0])} in what the chat template writes; give "
        "--chat-template a copy of it with {% generation %} and {% endgeneration %} around such turns"
    )


def with_content(chat: Chat, index: int, content: str) -> Chat:
    turns = chat.messages
    return replace(chat, messages=[*turns[:index], turns[index] | {"content": content}, *turns[index + 1 :]])


def missing_stop(template: Template, chat: Chat, last: int) -> str:
    """For an answer that the template leaves open: the stop token with which it would go on, or the end token."""
    turns = chat.messages[: last + 1]
    with suppress(BadRow):
        longer = replace(chat, messages=[*turns, RESULT if "tool_calls" in turns[last] else QUESTION])
        text = template.render(longer, last + 2)
        span = find_turn(template, longer, last, text)
        if stop := max((stop for stop in template.stops if text.endswith(stop, *span)), key=len, default=None):
            return stop
    return str(template.variables.get("eos_token") or min(template.stops, default=""))


def as_written(template: Template, chat: Chat, count: int, prompt: bool) -> Chat:
    """Without the thoughts that the template drops, since it may write those as turns of their own until then."""
    whole = None
    for i, turn in enumerate(chat.messages[: count - 1]):
        if turn["role"] != "assistant":
            continue
        plain = without_reasoning(turn)
        plain |= {"content": ""} if "tool_calls" in turn else {}
        if plain != turn:
            whole = whole or template.render(chat, count, prompt)
            shorter = replace(chat, messages=[*chat.messages[:i], plain, *chat.messages[i + 1 :]])
            with suppress(BadRow):
                chat = shorter if template.render(shorter, count, prompt) == whole else chat
    return chat


def target_spans(template: Template, chat: Chat, text: str, count: int, prompt: bool = False) -> list[Span]:
    """Of the targets among the first `count` messages, in a text that starts with what those render as."""
    turns = [i for i in range(count) if chat.messages[i]["role"] == "assistant"]
    deferred = [i for i in turns if template.defers_text and i + 1 < count and speaks_before_result(chat, i)]
    if deferred:
        return spans_around_results(template, chat, deferred, count, prompt)
    marked = marked_spans(template, chat, text, count, prompt)
    if len(marked) == len(turns):
        return [span for i, span in zip(turns, marked, strict=True) if is_target(chat.messages[i])]
    chat = as_written(template, chat, count, prompt)
    return [find_turn(template, chat, i, text) for i in turns if is_target(chat.messages[i])]


def speaks_before_result(chat: Chat, index: int) -> bool:
    turn = chat.messages[index]
    return "tool_calls" in turn and bool(turn["content"]) and chat.messages[index + 1]["role"] in RESULT_ROLES


def spans_around_results(template: Template, chat: Chat, deferred: list[int], count: int, prompt: bool) -> list[Span]:
    """For templates that write the text beside a call after its results, which makes two spans of that turn. The turns
    are found without those texts, which are then put back one by one."""
    silent = chat
    for i in deferred:
        silent = with_content(silent, i, "")
    text = template.render(silent, count, prompt)
    spans = target_spans(template, silent, text, count, prompt)
    for i in deferred:
        at = shared_length(text, template.render(with_content(silent, i, SENTINEL), count, prompt))
        silent = with_content(silent, i, chat.messages[i]["content"])
        longer = template.render(silent, count, prompt)
        grown = len(longer) - len(text)
        if longer[:at] + longer[at + grown :] != text:
            raise not_found(chat.messages[i])
        spans = [(begin + grown, end + grown) if begin >= at else (begin, end) for begin, end in spans]
        said = longer[at : at + grown].rstrip()
        if (
            next((turn["role"] for turn in chat.messages[i + 1 :] if turn["role"] not in RESULT_ROLES), "")
            == "assistant"
        ):
            said = template.closers.split(said)[0]  # The model must not learn to stop before its answer.
        if said and is_target(chat.messages[i]):
            spans = sorted([*spans, (at, at + len(said))])
        text = longer
    return spans


def marked_spans(template: Template, chat: Chat, text: str, count: int, prompt: bool) -> list[Span]:
    if not template.program.has_marks:
        return []
    pieces = any_of(list(GENERATION_MARKS.values())).split(template.render(chat, count, prompt, **GENERATION_MARKS))
    if not text.startswith("".join(pieces)):
        return []
    spans, end = [], 0
    for outside, inside in zip(pieces[::2], pieces[1::2], strict=False):
        begin = end + len(outside)
        end = closed = begin + len(inside)
        # Some templates have the header inside their marks, or leave the end of the turn outside.
        header = text.find(template.opener, max(0, begin - len(template.opener)), begin + len(template.opener))
        if template.opener and header >= 0:
            begin = header + len(template.opener)
        closers = [closer.end() for closer in template.closers.finditer(text, begin, end)]
        if closers and not text[closers[-1] : end].strip():
            closed = closers[-1]
        elif not closers and (closer := template.closers.search(text, end)) and not text[end : closer.start()].strip():
            closed = closer.end()
        spans.append((begin, closed))
    return spans


def find_turn(template: Template, chat: Chat, index: int, text: str) -> Span:
    last = index + 1 == len(chat.messages)
    through = template.without_trailer(text if last else template.render(chat, index + 1))
    if not last and template.ending and through.rstrip().endswith(template.ending):
        through = through[: through.rindex(template.ending)]
    if index > 0:
        before = template.render(chat, index, prompt=True)
    else:  # Templates cannot render an empty chat.
        before = "".join(text.partition(template.opener)[:2]) if template.opener else ""

    span: Span | None
    if text.startswith(before) and text.startswith(through):
        ends = [closer.end() for closer in template.closers.finditer(text, len(before), len(through))]
        span = len(before), ends[-1] if ends else len(through)
        # A model that has no token for the end of a turn stops by writing the next one's header.
        if not ends and (header := any_of(template.stops).match(text, len(through))):
            span = len(before), header.end()
    else:
        span = align(
            template, chat, index, text, before, through if last else template.render(chat, index + 1, prompt=True)
        )
        # A turn that no token ends must not run on into the next message.
        if span and span[0] < len(through) < span[1] and text.startswith(through):
            header = any_of(template.stops).match(text, len(through))
            span = span[0], header.end() if header else len(through)

    turn = chat.messages[index]
    following = "" if last else chat.messages[index + 1]["content"].strip()
    if span and following and text.find(following, *span) >= 0 and following not in through:
        span = None
    if span is None or span[0] > span[1] or any(text.find(part, *span) < 0 for part in landmarks(turn)):
        raise not_found(turn)
    return span


def align(template: Template, chat: Chat, index: int, text: str, before: str, through: str) -> Span | None:
    """For templates that write a turn differently once others follow: many drop old reasoning, or move the system
    prompt to the last question. The number of turn ends stays the same, so it shows where this turn lies."""
    ends, ends_before, ends_through = (
        [0, *(closer.end() for closer in template.closers.finditer(part))] for part in (text, before, through)
    )
    if not len(ends_before) <= len(ends_through) <= len(ends):
        return None
    begin, end = ends[len(ends_before) - 1], ends[len(ends_through) - 1]
    if len(ends_before) == len(ends_through):  # Only the next turn's header ends this one.
        end = [*ends, len(text)][len(ends_through)]
    prompt = before[ends_before[-1] :]
    if text.startswith(prompt, begin):
        return begin + len(prompt), end
    # After a result there may be no header, and the last one is that of an earlier turn.
    follows_result = index > 0 and chat.messages[index - 1]["role"] in RESULT_ROLES
    markup = closing_markup(template, chat, index, before) if follows_result else None
    start = after_header(template, text, prompt, (begin, end)) if markup is None or template.opener in markup else None
    if start is None and index > 0:
        start = after_markup(template, text, prompt, begin, markup or closing_markup(template, chat, index, before))
    return None if start is None else (start, end)


def after_header(template: Template, text: str, prompt: str, within: Span) -> int | None:
    begin, end = within
    while template.opener and template.opener in prompt:
        prompt = prompt.partition(template.opener)[2]
        found = text.find(template.opener, begin, end)
        if found < 0:
            return None
        begin = found + len(template.opener)
    if text.startswith(prompt, begin):
        return begin + len(prompt)
    # What is left of the prompt may be a "<think>" that the finished chat lacks, but never a question.
    return begin if template.opener and text.endswith(template.opener, 0, begin) else None


def closing_markup(template: Template, chat: Chat, index: int, before: str) -> str:
    """What the prompt for a turn has after the text of the last message."""
    content = chat.messages[index - 1]["content"].rstrip() + SENTINEL
    with suppress(BadRow):
        _, found, after = template.render(with_content(chat, index - 1, content), index, True).rpartition(SENTINEL)
        return before[len(before) - shared_length(before[::-1], after[::-1]) :] if found else ""
    return ""


def after_markup(template: Template, text: str, prompt: str, begin: int, markup: str) -> int | None:
    """Some templates write the end of a prompt only while it is the end of the chat: DeepSeek's the token after the
    results and the header of a second call, and Gemma 4's the start of a thought. The turn follows what remains."""
    for tag in reversed(list(TAG.finditer(prompt, max(0, len(prompt) - len(markup))))):
        if text.startswith(prompt[: tag.start()], begin):
            start = begin + tag.start()
            return start + len(template.opener) if text.startswith(template.opener, start) else start
    return None
