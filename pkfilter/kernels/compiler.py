"""Turns a model's programs into machine code, once, and hands out their addresses."""

import hashlib
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from pkfilter.kernels import layout as at
from pkfilter.kernels.cache import cached, processor
from pkfilter.kernels.layout import Layout, Variant
from pkfilter.kernels.lowering import Program, vector_module
from pkfilter.model.spec import Spec
from pkfilter.model.storage import to_plain

_lock = threading.RLock()
_loaded: dict[str, "Compiled"] = {}


@dataclass(frozen=True, eq=False)
class Compiled:
    spec: Spec
    variant: Variant
    layout: Layout
    floors: NDArray[np.float64]
    addresses: NDArray[np.int64]  # 0 where a program is absent

    @property
    def is_kalman(self) -> bool:
        return self.layout.n_moments > self.layout.n_states


def vector_width() -> int:
    """Lanes per instruction stream: two registers' worth, since two chains of arithmetic overlap."""
    features = processor()[1].split(",")
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


def target_machine(triple: str | None = None, name: str | None = None, features: str | None = None) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    host = processor()
    options = {"cpu": name or host[0], "features": host[1] if features is None else features}
    return target.create_target_machine(**options, opt=2, reloc="pic", codemodel="small", jit=True)


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


def machine_code(programs: Mapping[str, Program]) -> bytes:
    return target_machine().emit_object(llvm.parse_assembly(vector_module(programs, vector_width())))


def load(code: bytes, names: list[str | None]) -> NDArray[np.int64]:
    """Maps machine code into the process, for good, and gives the address of each name."""
    with _lock:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        return np.array([_engine().get_function_address(name) if name else 0 for name in names], dtype=np.int64)


def structure_key(spec: Spec, variant: Variant) -> str:
    """All that a model's programs depend on: its structure, and not its values."""
    parts = (spec.blocks, spec.mixtures, (), spec.states, spec.motions, spec.endpoints, spec.start)
    return _spelled(parts, tuple(spec.names), variant)


@lru_cache(maxsize=64)
def _spelled(parts: tuple[Any, ...], names: tuple[str, ...], variant: Variant) -> str:
    return json.dumps([to_plain(Spec((), *parts)), names, variant])


def compile_model(spec: Spec, variant: Variant) -> Compiled:
    key = structure_key(spec, variant)
    with _lock:
        if key not in _loaded:
            header, code = cached(key, lambda: _make(spec, variant, key)).split(b"\n", 1)
            layout, floors, names = json.loads(header)
            addresses = load(code, names)
            addresses[at.MOVE] = addresses[at.MOVE] or addresses[at.FLOW]
            _loaded[key] = Compiled(spec, variant, Layout(*layout), np.array(floors, dtype=float), addresses)
        return _loaded[key]


def _make(spec: Spec, variant: Variant, key: str) -> bytes:
    from pkfilter.kernels.programs import build  # SymPy is slow to import, and a warm cache does without it

    layout, floors, table = build(spec, variant)
    prefix = hashlib.sha256(key.encode()).hexdigest()[:16]
    names = [None if program is None else f"program_{prefix}_{i}" for i, program in enumerate(table)]
    code = machine_code(
        {name: program for name, program in zip(names, table, strict=True) if name and program is not None}
    )
    return json.dumps([layout, floors, names]).encode() + b"\n" + code
