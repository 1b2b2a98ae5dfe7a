"""The bytecode of Python 3.10 to 3.14 as one small set of stack operations, which a `Frame` runs."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType
from typing import Any

Operation = tuple[Any, ...]  # a name, then its arguments

_VERSION = sys.version_info[:2]
_CALLEE_SLOTS = 1 if _VERSION < (3, 11) else 2  # from 3.11 on, `self` or a null lies beside the function


class Refusal(Exception):
    """Something could not be shown to be safe. The message says what, for the user."""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IGNORED = words(
    """NOP RESUME PRECALL EXTENDED_ARG KW_NAMES MAKE_CELL COPY_FREE_VARS GEN_START POP_BLOCK DELETE_FAST
    GET_ITER TO_BOOL CONVERT_VALUE NOT_TAKEN"""
)
_FIXED: dict[str, list[Operation]] = {
    **{name: [] for name in _IGNORED},
    "PUSH_NULL": [("null",)],
    "POP_TOP": [("pop", 1)],
    "POP_ITER": [("pop", 1)],
    "END_FOR": [("pop", 2 if _VERSION == (3, 12) else 1)],
    "DUP_TOP": [("copy", 1)],
    "DUP_TOP_TWO": [("copy", 2), ("copy", 2)],
    "ROT_TWO": [("swap", 2)],
    "ROT_THREE": [("swap", 3), ("swap", 2)],
    "ROT_FOUR": [("swap", 4), ("swap", 3), ("swap", 2)],
    "RETURN_VALUE": [("result",), ("stop",)],
    "RETURN_GENERATOR": [("constant", None)],
    "YIELD_VALUE": [("result",), ("constant", None)],
    "RAISE_VARARGS": [("stop",)],
    "RERAISE": [("stop",)],
    "LOAD_ASSERTION_ERROR": [("constant", AssertionError)],
    "LOAD_COMMON_CONSTANT": [("constant", AssertionError)],  # the others serve only identity tests
    "BINARY_SUBSCR": [("item",)],
    "BINARY_SLICE": [("build", "slice", 2), ("item",)],
    "STORE_SUBSCR": [("set_item",)],
    "STORE_SLICE": [("build", "slice", 2), ("set_item",)],
    "BINARY_ADD": [("binary", "+")],
    "BINARY_SUBTRACT": [("binary", "-")],
    "BINARY_MULTIPLY": [("binary", "*")],
    "INPLACE_ADD": [("binary", "+=")],
    "UNARY_NEGATIVE": [("combine", 1)],
    "UNARY_INVERT": [("combine", 1)],
    "UNARY_NOT": [("test",), ("constant", True)],
    "COMPARE_OP": [("binary", "<")],
    "CONTAINS_OP": [("contains",)],
    "IS_OP": [("pop", 2), ("constant", True)],
    "FORMAT_SIMPLE": [("combine", 1)],
    "FORMAT_WITH_SPEC": [("combine", 2)],
    "LIST_TO_TUPLE": [],
    "BEFORE_WITH": [("enter",)],
    "SETUP_WITH": [("enter",)],
    "LOAD_SPECIAL": [("enter",), ("pop", 1), ("null",)],
}
_EFFECTS = {
    "STORE_ATTR": "sets the attribute {}",
    "DELETE_ATTR": "deletes the attribute {}",
    "STORE_GLOBAL": "sets the global {}",
    "IMPORT_NAME": "imports {}",
}


def _constant(value: Any) -> list[Operation]:
    """Python 3.14 folds slices into constants. They are built again, so that their bounds are seen."""
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
    elif isinstance(value, tuple) and any(isinstance(part, slice) for part in value):
        parts = value
    else:
        return [("constant", value)]
    return [
        *(step for part in parts for step in _constant(part)),
        ("build", type(value).__name__, len(parts)),
    ]


def _translate(instruction: dis.Instruction, keywords: tuple[str, ...]) -> list[Operation]:
    name, count, value = instruction.opname.replace("_BORROW", ""), instruction.arg or 0, instruction.argval
    if name in _FIXED:
        return _FIXED[name]
    match name:
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return _constant(value)
        case "RETURN_CONST":
            return [("constant", value), ("result",), ("stop",)]
        case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_AND_CLEAR" | "LOAD_DEREF" | "LOAD_CLOSURE":
            return [("load", value)]
        case "STORE_FAST" | "STORE_DEREF":
            return [("store", value)]
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            return list(zip(name.lower().split("_")[::2], value, strict=True))
        case "LOAD_GLOBAL":
            load: list[Operation] = [("load_global", value)]
            null: list[Operation] = [("null",)] * (_VERSION >= (3, 11) and count & 1)
            return null + load if _VERSION < (3, 13) else load + null
        case "LOAD_ATTR":
            return [("attribute", value)] + [("null",)] * (_VERSION >= (3, 12) and count & 1)
        case "LOAD_METHOD":
            return [("attribute", value)] + [("null",)] * (_CALLEE_SLOTS - 1)
        case "LOAD_SUPER_ATTR":
            return [("call", 3, ()), ("attribute", value)] + [("null",)] * (count & 1)
        case "CALL" | "CALL_FUNCTION" | "CALL_METHOD":
            return [("call", count + _CALLEE_SLOTS, keywords)]
        case "CALL_KW" | "CALL_FUNCTION_KW":
            return [("pop", 1), ("call", count + _CALLEE_SLOTS, keywords)]
        case "CALL_FUNCTION_EX":
            return [("call_starred", _CALLEE_SLOTS, 2 if count & 1 or _VERSION >= (3, 14) else 1)]
        case "CALL_INTRINSIC_1" if instruction.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            return []
        case "MAKE_FUNCTION" if not count & 3:  # 3: default values
            return [("pop", int(_VERSION < (3, 11))), ("function", count.bit_count())]
        case "SET_FUNCTION_ATTRIBUTE" if not count & 3:
            return [("swap", 2), ("pop", 1)]
        case "COPY" | "SWAP":
            return [(name.lower(), count)]
        case "BINARY_OP":
            return [("item",) if instruction.argrepr == "[]" else ("binary", instruction.argrepr)]
        case "BUILD_TUPLE" | "BUILD_SLICE":
            return [("build", name.removeprefix("BUILD_").lower(), count)]
        case "BUILD_LIST" | "BUILD_SET" | "BUILD_MAP" | "BUILD_CONST_KEY_MAP":
            return [
                ("build", "list", {"BUILD_MAP": 2 * count, "BUILD_CONST_KEY_MAP": count + 1}.get(name, count))
            ]
        case "BUILD_STRING":
            return [("combine", count)]
        case "FORMAT_VALUE":
            return [("combine", 2 if count & 4 else 1)]
        case "LIST_APPEND" | "SET_ADD":
            return [("append", count)]
        case "MAP_ADD":
            return [("append", count + 1), ("append", count)]
        case "LIST_EXTEND" | "SET_UPDATE" | "DICT_UPDATE" | "DICT_MERGE":
            return [("spread",), ("append", count)]
        case "UNPACK_SEQUENCE":
            return [("unpack", count)]
        case "UNPACK_EX":
            return [("unpack_starred", count & 255, count >> 8)]
        case "FOR_ITER":
            return [("loop", value, _VERSION >= (3, 12))]
        case "JUMP_FORWARD" | "JUMP_BACKWARD" | "JUMP_ABSOLUTE" | "JUMP_BACKWARD_NO_INTERRUPT":
            return [("branch", value), ("stop",)]
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [("branch", value), ("test",)]
        case _ if name.startswith("POP_JUMP_"):
            return [("pop", 1) if name.endswith("NONE") else ("test",), ("branch", value)]
        case _ if name.startswith(("BINARY_", "INPLACE_")):
            return [("binary", "/" if name.startswith("BINARY_") else "/=")]
    return [("refuse", _EFFECTS.get(name, f"uses the instruction {name}").format(value))]


@lru_cache(maxsize=512)
def operations(code: CodeType) -> list[Operation]:
    """What `code` does. ("label", offset) marks where jumps land; exception handlers are never reached."""
    if _VERSION > (3, 14):
        raise Refusal("is not inspected on this version of Python")
    instructions = list(dis.get_instructions(code))
    result: list[Operation] = []
    keywords: tuple[str, ...] = ()
    for instruction, following in zip(instructions, [*instructions[1:], instructions[-1]], strict=True):
        name = instruction.opname
        if name == "SETUP_FINALLY" or (name == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"):
            raise Refusal("has a try statement")
        if instruction.is_jump_target:
            result.append(("label", instruction.offset))
        result += _translate(instruction, keywords)
        if name == "KW_NAMES" or (name == "LOAD_CONST" and following.opname.endswith("_KW")):
            keywords = code.co_consts[instruction.arg or 0]
        elif name.startswith("CALL"):
            keywords = ()
    return result
