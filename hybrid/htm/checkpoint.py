"""Checkpoints: a safetensors file of named fields, with a version and a checksum. docs/htm.md gives the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor

from hybrid.htm import capacity, inputs
from hybrid.htm.config import Config
from hybrid.htm.invariants import check_state
from hybrid.htm.layout import Spec, state_layout
from hybrid.runtime import atomic

FORMAT, VERSION = "hybrid.htm", "1"
_STREAMS_AT_ONCE = 32  # a strided copy between devices goes through a temporary on the GPU


class Model(Protocol):
    """What a checkpoint needs of a module."""

    kind: ClassVar[str]
    state: Tensor

    @property
    def config(self) -> Config: ...

    @classmethod
    def spec_of(cls, config: Config) -> Spec: ...

    @classmethod
    def _from_state(cls, config: Config, state: Tensor) -> Self: ...


_MODELS: dict[str, type[Model]] = {}
M = TypeVar("M", bound=type[Model])


def loadable(model: M) -> M:
    """Decorates the class that `read` makes of a file with its `kind` of fields."""
    _MODELS[model.kind] = model
    return model


class CheckpointError(ValueError):
    """A file is not a checkpoint that can be used."""


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    described = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    entries = {key: value for key, value in header.items() if key != "sha256"}
    digest = hashlib.sha256(json.dumps([entries, described], sort_keys=True).encode())
    for _, tensor in sorted(tensors.items()):
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _copy_field(target: Tensor, source: Tensor) -> Tensor:
    for into, part in zip(target.split(_STREAMS_AT_ONCE), source.split(_STREAMS_AT_ONCE), strict=True):
        into.copy_(part)
    return target


def _on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _sort_metadata(file: BinaryIO) -> None:
    """safetensors writes its metadata in a random order, and equal states should be equal files."""
    size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(size))
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    if len(text) <= size:
        file.seek(8)
        file.write(text.ljust(size))


def write(
    path: str | os.PathLike[str], kind: str, model: Model, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
) -> None:
    """Saves `model` with the `tensors` and JSON `metadata` of whatever `kind` of object holds it."""
    described = {"model": model.kind, "config": json.dumps(dataclasses.asdict(model.config))}
    described["extra"] = json.dumps(dict(metadata))
    write_fields(path, kind, _used_fields(model.spec_of(model.config), model.state), described, tensors)


def _used_fields(spec: Spec, state: Tensor) -> dict[str, Tensor]:
    layout = state_layout(spec)
    return {name: view for name, view in layout.views(state).items() if layout.fields[name].size}


def write_fields(
    path: str | os.PathLike[str],
    kind: str,
    fields: Mapping[str, Tensor],
    described: Mapping[str, str],
    extras: Mapping[str, Tensor] | None = None,
) -> None:
    """Saves `fields`, each [streams, ...], with `described` among the metadata."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {path}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its folder does not exist")
    stored = {f"model.{name}": _copy_field(_on_host(view), view) for name, view in fields.items()}
    stored |= {f"extra.{name}": _on_host(tensor).copy_(tensor.detach()) for name, tensor in (extras or {}).items()}
    header = {"format": FORMAT, "version": VERSION, "kind": kind, **described}
    header["sha256"] = _checksum(header, stored)

    with atomic.replacing(target) as draft:
        try:
            save_file(stored, draft, header)
        except SafetensorError as error:
            raise OSError(f"cannot save to {path}: {error}") from None
        with draft.open("rb+") as file:
            _sort_metadata(file)


def read(path: str | os.PathLike[str], kind: str, device: inputs.Device = None) -> tuple[Any, dict[str, Tensor], Any]:
    """The model, tensors and metadata that `write` was given, on `device`. Only the model's contents are checked."""
    place = inputs.device_of(device)
    with reading(path, kind) as (header, stored):
        model, metadata = _model(header, stored, place), json.loads(header["extra"])
    extras = {name.removeprefix("extra."): tensor for name, tensor in stored.items() if name.startswith("extra.")}
    return model, {name: tensor.to(place, copy=True) for name, tensor in extras.items()}, metadata


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], kind: str) -> Iterator[tuple[dict[str, str], dict[str, Tensor]]]:
    """A file's metadata and tensors. What the block finds missing or wrong in them becomes a CheckpointError."""
    try:
        yield _open(Path(path), kind)
    except KeyError as error:
        raise CheckpointError(f"cannot load {path}: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"cannot load {path}: {error}") from None


def _stored_field(stored: Mapping[str, Tensor], name: str, dtype: torch.dtype, shape: list[int]) -> Tensor:
    found = stored[f"model.{name}"]
    if (found.dtype, list(found.shape)) != (dtype, shape):
        raise ValueError(f"{name} is {found.dtype} {list(found.shape)}, not {dtype} {shape}")
    return found


def fill_fields(fields: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
    """Copies into `fields` what `write_fields` stored of them."""
    for name, view in fields.items():
        _copy_field(view, _stored_field(stored, name, view.dtype, list(view.shape)))


def _open(path: Path, kind: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # for Python's own errors about a missing or unreadable file
    try:
        with safe_open(path, "pt", device="cpu") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise ValueError("it is not an HTM checkpoint")
            if header["version"] != VERSION:
                raise ValueError(f"it has format version {header['version']}, and this hybrid reads only {VERSION}")
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise ValueError(f"it is cut short, or not a safetensors file ({error})") from None
    if header["sha256"] != _checksum(header, stored):
        raise ValueError("it is corrupt: its checksum does not match")
    if header["kind"] != kind:
        raise ValueError(f"it was saved by {header['kind']}, not {kind}")
    return header, stored


def _model(header: Mapping[str, str], stored: Mapping[str, Tensor], device: torch.device) -> Model:
    model, config = _MODELS[header["model"]], Config(**json.loads(header["config"]))
    if header["kind"] in _MODELS and header["kind"] != model.kind:
        raise ValueError(f"it claims to be of {header['kind']}, but holds the fields of {model.kind}")
    spec, streams = model.spec_of(config), stored["model.seed"].numel()
    layout = state_layout(spec)
    for name, field in layout.fields.items():
        if field.size:  # before any memory is taken on the header's word
            _stored_field(stored, name, field.dtype, [streams, *field.shape])
    capacity.check_fits(spec, streams, device)
    state = torch.zeros(streams, layout.size, dtype=torch.uint8, device=device)
    fill_fields(_used_fields(spec, state), stored)
    check_state(state, spec)
    return model._from_state(config, state)
