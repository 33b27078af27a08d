"""Runs a chat template with the Jinja dialect of transformers, on a fixed date and within limits."""

import json
import resource
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from .errors import BadRow, Refusal, one_line
from .values import Json

# What {% generation %} and {% endgeneration %} write. Nothing, unless these variables are given.
GENERATION_MARKS = {"generation_begins": "\ufdd0", "generation_ends": "\ufdd1"}
SECONDS = 2.0  # Of the processor, for one chat. Real templates take milliseconds.
MOST_GROWTH_KIB = 1 << 20
MOST_REPEATS = 1 << 24


class Rejected(BadRow):
    """The template raised an error."""


class Runaway(Refusal):
    """Not a fault of the row, so no other form of it is tried."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the chat template {what}, and was stopped; mend it, or give another with --chat-template")


def peak_kib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Budget:
    """Checked in every loop and call, since signals reach only the main thread."""

    def __init__(self, messages: int) -> None:
        self.seconds = SECONDS * (1 + (messages / 1000) ** 2)  # Some templates look ahead from every message.
        self.next_check = time.monotonic() + 0.02
        self.start: tuple[float, int] | None = None

    def spend(self) -> None:
        if time.monotonic() < self.next_check:
            return
        self.next_check = time.monotonic() + 0.02
        self.start = self.start or (time.thread_time(), peak_kib())
        if time.thread_time() - self.start[0] > self.seconds:
            raise Runaway(f"ran for {self.seconds:.0f} s on one chat")
        if peak_kib() - self.start[1] > MOST_GROWTH_KIB:
            raise Runaway("took more than 1 GiB for one chat")


BUDGET: ContextVar[Budget] = ContextVar("budget")


def counted(items: Iterable[Any]) -> Iterator[Any]:
    budget = BUDGET.get()
    for item in items:
        budget.spend()
        yield item


class Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        begin, end = (nodes.Output([nodes.Name(name, "load")], lineno=line) for name in GENERATION_MARKS)
        return [begin, nodes.Scope(body, lineno=line), end]


class PublicNamespace(Namespace):
    """A name such as __html__ would be called from outside the sandbox."""

    def __init__(self, /, *given: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace cannot have the name {name}")
        super().__setitem__(name, value)


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def reject(reason: str) -> NoReturn:
    raise TemplateError(reason)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, today: datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
        self.filters.update(tojson=to_json, counted=counted)
        self.globals.update(
            raise_exception=reject,
            strftime_now=lambda form: today.strftime(form),
            namespace=PublicNamespace,
            dict=lambda *given, **named: dict(*given, **named),  # The class has methods that change their argument.
        )

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        BUDGET.get().spend()
        return super().call(context, function, *given, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        def size(value: Any) -> int:
            return (
                value.bit_length()
                if isinstance(value, int)
                else len(value)
                if isinstance(value, str | list | tuple)
                else 0
            )

        are_numbers = operator == "*" and isinstance(left, int) and isinstance(right, int)
        for value, count in ((left, right), (right, left))[: 1 if operator == "**" else 2]:
            if isinstance(count, int) and size(value) * (1 if are_numbers else count) > MOST_REPEATS:
                raise Runaway("makes a huge value")
        return super().call_binop(context, operator, left, right)


class Program:
    def __init__(self, source: str, today: datetime) -> None:
        sandbox = Sandbox(today)
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
            tree.set_environment(sandbox)
            self.compiled = sandbox.from_string(tree)
        except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f" on its line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise Refusal(f"the chat template is not valid Jinja{line}: {one_line(error)}; mend it") from error
        self.has_marks = any(name.name in GENERATION_MARKS for name in tree.find_all(nodes.Name))

    def run(self, variables: Json) -> str:
        BUDGET.set(Budget(len(variables["messages"])))
        try:
            return self.compiled.render(variables)
        except Runaway:
            raise
        except Exception as error:
            raise Rejected(f"the model's chat template rejects this chat: {one_line(error)[:500]}") from error
