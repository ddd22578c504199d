"""The names that a function reads, if its bytecode can do nothing but read names, compute and call."""

import dis
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

# An allowlist. Among what it leaves out: stores to anything but a local variable, imports, exception handlers, `with`,
# generators, nested functions, `super()`, sets and string formatting. So is any opcode that a later Python adds.
LOCAL_OPCODES = frozenset({
    "RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "COPY_FREE_VARS", "PUSH_NULL", "POP_TOP", "COPY", "SWAP",
    "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT",
    "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW",
    "STORE_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST",
    "BINARY_OP", "BINARY_SLICE", "UNARY_NEGATIVE", "UNARY_NOT", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL",
    "BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "LIST_EXTEND", "UNPACK_SEQUENCE", "UNPACK_EX",
    "GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER", "JUMP_FORWARD", "JUMP_BACKWARD",
    "POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE",
    "CALL", "CALL_KW", "RETURN_VALUE", "RAISE_VARARGS",
})  # fmt: skip


@dataclass(frozen=True)
class Reads:
    """The names that a function reads."""

    paths: tuple[tuple[str, ...], ...]  # a global or closure variable, then the attributes read directly from it
    attributes: tuple[str, ...]  # read from any other value


@lru_cache(maxsize=256)
def find_reads(code: CodeType) -> Reads | None:
    """Return the names that `code` reads, or None if an instruction is not known to be free of side effects."""
    paths: list[list[str]] = []
    attributes: list[str] = []
    is_in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append([instruction.argval])
            is_in_path = True
        elif instruction.opname == "LOAD_ATTR":
            is_in_path = is_in_path and not instruction.is_jump_target
            (paths[-1] if is_in_path else attributes).append(instruction.argval)
        elif instruction.opname in LOCAL_OPCODES:
            is_in_path = False
        else:
            return None
    return Reads(tuple(dict.fromkeys(map(tuple, paths))), tuple(dict.fromkeys(attributes)))
