"""The bytecode of Python 3.10 to 3.14 as one small set of stack operations, which a `Frame` runs."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from torchfit._fast.values import Refusal, words

Operation = tuple[Any, ...]  # a name, then its arguments

_VERSION = sys.version_info[:2]
_NULL_SLOTS = int(_VERSION >= (3, 11))  # `self` or a null lies beside a function that is to be called
_EFFECTS = {"STORE_ATTR": "sets the attribute", "STORE_GLOBAL": "sets the global", "IMPORT_NAME": "imports"}
_IGNORED = words(
    """NOP RESUME PRECALL EXTENDED_ARG KW_NAMES MAKE_CELL COPY_FREE_VARS GEN_START POP_BLOCK DELETE_FAST
    GET_ITER TO_BOOL CONVERT_VALUE NOT_TAKEN LIST_TO_TUPLE"""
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
    "LOAD_ASSERTION_ERROR": [("constant", AssertionError)],
    "LOAD_COMMON_CONSTANT": [("constant", AssertionError)],  # the others serve only identity tests
    "BINARY_SUBSCR": [("item",)],
    "BINARY_SLICE": [("slice", 2), ("item",)],
    "STORE_SUBSCR": [("set_item",)],
    "STORE_SLICE": [("slice", 2), ("set_item",)],
    "BINARY_ADD": [("compute", 2, "+")],
    "BINARY_SUBTRACT": [("compute", 2, "-")],
    "BINARY_MULTIPLY": [("compute", 2, "*")],
    "BINARY_MODULO": [("compute", 2, "%")],
    "INPLACE_MODULO": [("compute", 2, "%=")],
    "COMPARE_OP": [("compute", 2, "<")],
    "CONTAINS_OP": [("compute", 2, "<")],
    "UNARY_NOT": [("compute", 1, "<")],
    "UNARY_NEGATIVE": [("compute", 1, "-")],
    "UNARY_INVERT": [("compute", 1, "-")],
    "FORMAT_SIMPLE": [("format", 1)],
    "FORMAT_WITH_SPEC": [("format", 2)],
    "IS_OP": [("pop", 2), ("constant", ...)],
    "BEFORE_WITH": [("enter",)],
    "SETUP_WITH": [("enter",)],
    "LOAD_SPECIAL": [("enter",), ("pop", 1), ("null",)],
}


def _translate(instruction: dis.Instruction, keywords: tuple[str, ...]) -> list[Operation]:
    name, count, value = instruction.opname.replace("_BORROW", ""), instruction.arg or 0, instruction.argval
    match name:
        case _ if name in _FIXED:
            return _FIXED[name]
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return [("constant", value)]
        case "RETURN_CONST":
            return [("constant", value), ("result",), ("stop",)]
        case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_AND_CLEAR" | "LOAD_DEREF" | "LOAD_CLOSURE":
            return [("load", value)]
        case "STORE_FAST" | "STORE_DEREF":
            return [("store", value)]
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            return list(zip(name.lower().split("_")[::2], value, strict=True))
        case "LOAD_GLOBAL" if count & _NULL_SLOTS:
            return [("null",), ("load_global", value)] + [("swap", 2)] * (_VERSION >= (3, 13))
        case "LOAD_GLOBAL":
            return [("load_global", value)]
        case "LOAD_ATTR":
            return [("attribute", value)] + [("null",)] * (_VERSION >= (3, 12) and count & 1)
        case "LOAD_METHOD":
            return [("attribute", value)] + [("null",)] * _NULL_SLOTS
        case "LOAD_SUPER_ATTR":
            return [("call", 3, ()), ("attribute", value)] + [("null",)] * (count & 1)
        case "CALL" | "CALL_FUNCTION" | "CALL_METHOD":
            return [("call", count + 1 + _NULL_SLOTS, keywords)]
        case "CALL_KW" | "CALL_FUNCTION_KW":
            return [("pop", 1), ("call", count + 1 + _NULL_SLOTS, keywords)]
        case "CALL_FUNCTION_EX":
            return [("call_starred", 2 + _NULL_SLOTS + (count & 1 or _VERSION >= (3, 14)))]
        case "CALL_INTRINSIC_1" if instruction.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            return []
        case "MAKE_FUNCTION" if not count & 3:  # 3: default values
            return [("pop", int(_VERSION < (3, 11))), ("function", count.bit_count())]
        case "SET_FUNCTION_ATTRIBUTE" if not count & 3:
            return [("swap", 2), ("pop", 1)]
        case "COPY" | "SWAP" | "BUILD_TUPLE" | "BUILD_LIST" | "BUILD_SLICE":
            return [(name.lower().removeprefix("build_"), count)]
        case "BUILD_SET" | "BUILD_MAP" | "BUILD_CONST_KEY_MAP":
            return [("list", 1 - dis.stack_effect(instruction.opcode, count)), ("hash",)]
        case "BUILD_STRING" | "FORMAT_VALUE":
            return [("format", 1 - dis.stack_effect(instruction.opcode, count))]
        case "BINARY_OP":
            return [("item",) if instruction.argrepr == "[]" else ("compute", 2, instruction.argrepr)]
        case "LIST_APPEND":
            return [("append", count)]
        case "SET_ADD":
            return [("hash",), ("append", count)]
        case "MAP_ADD":
            return [("append", count + 1), ("hash",), ("append", count)]
        case "SET_UPDATE":
            return [("spread",), ("hash",), ("append", count)]
        case "LIST_EXTEND" | "DICT_UPDATE" | "DICT_MERGE":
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
            return [("copy", 1), ("branch_if", value, "TRUE" in name), ("pop", 1)]
        case _ if name.startswith("POP_JUMP_") and name.endswith("NONE"):
            return [("pop", 1), ("branch", value)]
        case _ if name.startswith("POP_JUMP_"):
            return [("branch_if", value, name.endswith("TRUE"))]
        case _ if name.startswith(("BINARY_", "INPLACE_")):
            return [("compute", 2, "/" if name.startswith("BINARY_") else "/=")]
    return [("refuse", f"{_EFFECTS[name]} {value}" if name in _EFFECTS else f"uses the instruction {name}")]


@lru_cache(maxsize=512)
def operations(code: CodeType) -> list[Operation]:
    """What `code` does. ("label", offset) marks where jumps land; exception handlers are never reached."""
    if _VERSION > (3, 14):
        raise Refusal("is not inspected on this version of Python")
    instructions = list(dis.get_instructions(code))
    result: list[Operation] = []
    keywords: tuple[str, ...] = ()
    for instruction, following in pairwise([*instructions, instructions[-1]]):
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
