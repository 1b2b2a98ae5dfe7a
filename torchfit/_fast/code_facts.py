"""The names that a function's code mentions. The code is only searched for them, never interpreted."""

from __future__ import annotations

import dis
import re
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from torchfit._base.torch_internals import words

WRITING_METHODS = words(
    """append appendleft extend extendleft insert pop popleft popitem remove discard clear add update
    setdefault sort reverse rotate move_to_end difference_update intersection_update
    symmetric_difference_update setattr delattr setitem delitem __setattr__ __delattr__ __setitem__
    __delitem__ register_buffer register_parameter add_module train eval"""
)
# Code that mentions one of these may hand a built-in function to C, whose call of it no profiler sees.
_CALLS_BACK = words("map filter key partial reduce iter starmap accumulate")
_LOOKS_UP_NAMES = words("getattr __getattribute__ attrgetter methodcaller")
_WRITES = re.compile(r"(STORE|DELETE)_(ATTR|SUBSCR|SLICE|GLOBAL|DEREF)|INPLACE_")


class CodeFacts(NamedTuple):
    names: frozenset[str]  # of attributes, globals and keywords, also as texts
    global_names: frozenset[str]
    imports: frozenset[str]
    looks_up_names: bool
    name_pieces: frozenset[str]  # of which it may build the name that it looks up
    lists_attributes: bool
    calls_back: bool
    may_write: bool


@lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> CodeFacts:
    constants = (part for one in code.co_consts for part in (one if type(one) is tuple else [one]))
    texts = [one for one in constants if type(one) is str]
    names = frozenset({*code.co_names, *filter(str.isidentifier, texts)})
    steps = list(dis.get_instructions(code))
    # Since Python 3.11 `+=` and its kin are kinds of BINARY_OP.
    writes = any(
        _WRITES.match(step.opname) or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in steps
    )
    looks_up_names = not names.isdisjoint(_LOOKS_UP_NAMES)
    pieces = (re.findall(r"\w\w+", text) for text in texts if looks_up_names and " " not in text)
    return CodeFacts(
        names=names,
        global_names=frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL")),
        imports=frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        looks_up_names=looks_up_names,
        name_pieces=frozenset().union(*pieces),
        lists_attributes=not names.isdisjoint({"vars", "__dict__"}),
        calls_back=not names.isdisjoint(_CALLS_BACK),
        may_write=writes or not names.isdisjoint(WRITING_METHODS),
    )
