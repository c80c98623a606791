"""What a model becomes under a set of options. Nothing here runs a model, and with a `target` nothing needs a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, overload

from ferrule import _native
from ferrule._compiler import Source, _native_source, _prepare
from ferrule._errors import OptionError
from ferrule._from_json import from_json
from ferrule._model import as_names
from ferrule._options import CompileOptions
from ferrule._records import (
    BlockChoice,
    Component,
    HirReflection,
    LirReflection,
    ManifestDifference,
    MirReflection,
)


@overload
def reflect(
    source: Source, level: Literal["hir"] = "hir", options: CompileOptions | None = None, **fields: object
) -> HirReflection: ...
@overload
def reflect(
    source: Source, level: Literal["mir"], options: CompileOptions | None = None, **fields: object
) -> MirReflection: ...
@overload
def reflect(
    source: Source, level: Literal["lir"], options: CompileOptions | None = None, **fields: object
) -> LirReflection: ...
def reflect(
    source: Source, level: str = "hir", options: CompileOptions | None = None, **fields: object
) -> HirReflection | MirReflection | LirReflection:
    """Describes the named ops, the primitives, or the kernels and buffers. It generates no code.

    At "lir" with a `dim_binding`, this is the layout for that binding.
    """
    arguments = _native_source(source), _prepare(options, fields)
    if level == "hir":
        return from_json(HirReflection, _native.reflect_hir(*arguments))
    if level == "mir":
        return from_json(MirReflection, _native.reflect_mir(*arguments))
    if level == "lir":
        return from_json(LirReflection, _native.reflect_lir(*arguments))
    raise OptionError(f"the level must be hir, mir or lir, not {level!r}")


def manifest_difference(template: LirReflection, specialized: LirReflection) -> ManifestDifference:
    def only_in(one: LirReflection, other: LirReflection) -> tuple[str, ...]:
        names = {param.name for param in other.params}
        return tuple(param.name for param in one.params if param.name not in names)

    return ManifestDifference(
        template.arena_bytes, specialized.arena_bytes, only_in(template, specialized), only_in(specialized, template)
    )


def probe_specialization(
    source: Source, block_specialization: str, options: CompileOptions | None = None, **fields: object
) -> tuple[BlockChoice, ...]:
    """The blocks that would take a specialization."""
    native_options = _prepare(options, fields | {"block_specialization": block_specialization})
    return from_json(tuple[BlockChoice, ...], _native.probe_specialization(_native_source(source), native_options))


def reflect_component(
    source: Source, name: str, dim_binding: Mapping[str, int], options: CompileOptions | None = None, **fields: object
) -> Component:
    """The layout and the cache key of a named variant of a model, such as "prefill" or "decode"."""
    text = _native.reflect_component(_native_source(source), _prepare(options, fields | {"dim_binding": dim_binding}))
    return dataclasses.replace(from_json(Component, text), name=name)


def run_passes(
    source: Source, passes: str | Iterable[str], options: CompileOptions | None = None, **fields: object
) -> str:
    """The graph as text after just these passes, in this order."""
    return _native.run_passes(_native_source(source), as_names(passes), _prepare(options, fields))
