"""The names in Python code, and whose code it is."""

import dis
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import NamedTuple

Path = tuple[str, ...]

_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_STORES = "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_GLOBAL"
_ITEM_STORES = "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_MUTATORS |= {"pop", "popleft", "popitem", "remove", "discard", "clear"}


class Names(NamedTuple):
    used: frozenset[str]
    dotted: frozenset[Path]  # each global, with the attributes that follow it
    imported: frozenset[str]
    assigned: frozenset[str]
    mutated: frozenset[str]  # these may be containers that it changes


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    """With those of its lambdas and comprehensions, and strings that `getattr` could take."""
    ops = list(dis.get_instructions(code))
    strings = (x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
    used = frozenset((*code.co_names, *code.co_freevars, *strings))
    imported = frozenset(op.argval for op in ops if op.opname == "IMPORT_NAME")
    assigned = frozenset(op.argval for op in ops if op.opname in _STORES)
    mutates = any(op.opname in _ITEM_STORES for op in ops) or not used.isdisjoint(_MUTATORS)
    inner = [names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    own = used, frozenset(_dotted(ops)), imported, assigned, used if mutates else assigned
    return Names(*(frozenset().union(*sets) for sets in zip(own, *inner, strict=True)))


def _dotted(ops: list[dis.Instruction]) -> Iterator[Path]:
    named = [op for op in ops if op.opname != "EXTENDED_ARG"]
    for i, op in enumerate(named):
        if op.opname == "LOAD_GLOBAL":
            after = itertools.takewhile(lambda x: x.opname in _ATTRIBUTES, named[i + 1 :])
            yield tuple(x.argval for x in (op, *after))


@functools.lru_cache(1024)
def is_installed(package: str) -> bool:
    """Whether it is of Python's own or in `site-packages`, and so not the user's project."""
    module = getattr(sys.modules.get(package), "__dict__", {})
    path = module.get("__file__") or next(iter(module.get("__path__", ())), None)
    if path is None:
        return package in sys.stdlib_module_names
    is_library = "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
    return is_library and package != "__main__"
