"""From a record to the arrays of one call of the model."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.cache import store
from trtbuild.data import arrays, shapes, text
from trtbuild.data.records import ARRAY_SUFFIXES, FILE, Cell, Columns, Record, Source, StoredArray
from trtbuild.recipe.schema import Recipe
from trtbuild.records.interface import Feed, Interface, Port
from trtbuild.support import files
from trtbuild.support.errors import InputError, listed, nearest, raise_all
from trtbuild.support.packing import dtype_named

_IMAGE_COLUMNS = (FILE, "image", "path", "filename", "file_name", "image_path", "filepath", "file_path")


class Feeder:
    """Binds each model input to a column of one source, a constant, the tokenizer or an image's resize.

    With `verbatim`, arrays are told apart by their bytes, and otherwise by the numbers that the model gets.
    """

    def __init__(self, recipe: Recipe, interface: Interface, source: Source, verbatim: bool = False) -> None:
        self.verbatim = verbatim
        self.recipe, self.ports, self.source = recipe, interface.inputs, source
        self.tokenizer = text.Tokenizer(recipe.tokenizer) if recipe.tokenizer else None
        self.texts: list[str] = []
        self.bound: dict[str, str] = {}  # Input to column.
        faults = []
        for port in self.ports:
            try:
                self._bind(port)
            except InputError as error:
                faults.append(str(error))
        raise_all(list(dict.fromkeys(faults)))
        if not self.columns:
            raise InputError(f"No input reads {source.location}: every one is a constant. Remove a `constant`.")

    @cached_property
    def columns(self) -> Columns:
        def fed_as(column: str) -> str | None:
            types = {port.dtype for port in self.ports if self.bound.get(port.name) == column}
            return types.pop() if len(types) == 1 and not self.verbatim else None

        return {column: fed_as(column) for column in (*self.bound.values(), *self.texts)}

    def _token_role(self, port: Port) -> str | None:
        entry = self.recipe.input(port.name)
        is_free = self.tokenizer and not entry.column and not self.source.column(port.name)
        return entry.tokens or (text.USUAL_INPUTS.get(port.name) if is_free else None)

    def _bind(self, port: Port) -> None:
        entry, source = self.recipe.input(port.name), self.source
        if entry.constant is not None:
            self._fitted(port, self._constant(port, {}), f"inputs.{port.name}.constant")
        elif self._token_role(port):
            assert self.recipe.tokenizer is not None
            first, second = self.recipe.tokenizer.column, self.recipe.tokenizer.pair_column
            wanted = [[first] if first else list(text.USUAL_COLUMNS), *([[second]] if second else [])]
            self.texts = [self._column(names, "the tokenizer", "Set tokenizer.column.") for names in wanted]
        elif not entry.from_image:
            takes_any = entry.image or (
                FILE in source.columns and FILE not in self.bound.values() and self._is_alone(port)
            )
            names = [entry.column] if entry.column else [port.name, *(_IMAGE_COLUMNS if takes_any else ())]
            remedy = f"Add it to the data, or set inputs.{port.name}.constant, .column, .image or .from_image."
            self.bound[port.name] = self._column(names, f"the input {port.name!r} ({port})", remedy)

    def _is_alone(self, port: Port) -> bool:
        others = (self.recipe.input(each.name) for each in self.ports if each is not port)
        return all(entry.constant is not None or entry.from_image for entry in others)

    def _column(self, names: list[str], needer: str, remedy: str) -> str:
        if found := self.source.column(*names):
            return found
        if self.source.columns == [FILE]:
            raise InputError(f"Nothing feeds {needer}: {self.source.location} gives one value a sample. {remedy}")
        close = nearest(names[0], self.source.columns).replace("Known", "It has")
        close += " Its first line must name the columns." if self.source.is_text else ""
        raise InputError(f"Nothing feeds {needer}: {self.source.location} has no {names[0]!r}.{close} {remedy}")

    def identity(self) -> Any:
        """Everything but a record's content that decides its feed."""
        entries = [self.recipe.input(port.name) for port in self.ports]
        specs = [entry.image for entry in entries if entry.image]
        libraries = [
            "pillow",
            *(["opencv-python-headless", "opencv-python"] if any(s.library == "opencv" for s in specs) else []),
        ]
        return [
            [entry.model_dump(mode="json", exclude={"shape"}) for entry in entries],
            [
                shapes.image_frame(self.recipe, port)
                for port, entry in zip(self.ports, entries, strict=True)
                if entry.image
            ],
            [store.version_of(name) for name in libraries] if specs else None,
            self.bound,
            self.tokenizer
            and [
                files.sha256_of([self.tokenizer.content.encode()]),
                self.tokenizer.settings.length,
                store.version_of("tokenizers"),
            ],
        ]

    def digest(self, record: Record) -> str:
        cells = ((record.cells[column], dtype) for column, dtype in self.columns.items())
        distinct = {cell if isinstance(cell, Path | StoredArray) else json.dumps(cell): dtype for cell, dtype in cells}
        digests = [_digest(cell, dtype, record) for cell, dtype in distinct.items()]
        return digests[0] if len(digests) == 1 else files.sha256_of(digest.encode() for digest in digests)

    def tokenized(self, record: Record) -> Feed:
        return self.tokenizer(*(str(record.cells[key]) for key in self.texts)) if self.tokenizer and self.texts else {}

    def first_call(self, record: Record) -> Feed:
        return self.feed(record)

    def feed(self, record: Record) -> dict[str, np.ndarray]:
        """One sample, with a batch axis of 1; or a whole call, as it was stored."""
        feed: dict[str, np.ndarray] = {}
        facts: dict[str, float] = {}
        tokens = self.tokenized(record)
        for port in self.ports:
            if port.name in self.bound:
                feed[port.name], found = self._from_cell(port, record.cells[self.bound[port.name]], record.where)
                facts = facts or found
            elif role := self._token_role(port) if self.recipe.input(port.name).constant is None else None:
                feed[port.name] = self._fitted(port, tokens[role], "tokenizer.length")
        batch = max((len(value) for value in feed.values() if value.ndim), default=1)
        for port in self.ports:
            entry = self.recipe.input(port.name)
            if entry.from_image and not facts:
                raise InputError(f"inputs.{port.name}.from_image needs image files, but {record.where} holds arrays.")
            if port.name not in feed:
                value = [facts[fact] for fact in entry.from_image] if entry.from_image else self._constant(port, feed)
                feed[port.name] = self._fitted(port, value, f"inputs.{port.name}")
                if port.shape and isinstance(port.shape[0], str) and len(feed[port.name]) == 1:
                    feed[port.name] = feed[port.name].repeat(batch, axis=0)
        return feed

    def _constant(self, port: Port, fed: Mapping[str, np.ndarray]) -> Any:
        """One number fills the input. A dynamic axis is as long as its namesake in `fed`, or as short as it may be."""
        entry = self.recipe.input(port.name)
        if not isinstance(entry.constant, int | float) or not port.shape or set(port.shape[1:]) <= {1}:
            return entry.constant
        named = (zip(each.shape or (), fed[each.name].shape, strict=False) for each in self.ports if each.name in fed)
        sizes = {dim: size for pairs in named for dim, size in pairs if isinstance(dim, str) and dim.isidentifier()}
        least = [1, *entry.shape[0].min[1:]] if entry.shape else [1] * len(port.shape)
        shape = [
            dim if isinstance(dim, int) else sizes.get(dim, low) for dim, low in zip(port.shape, least, strict=False)
        ]
        return np.full(shape, entry.constant)

    def stored_shape(self, record: Record, port: Port) -> tuple[int, ...] | None:
        """Of the array that feeds `port`, before any batch axis is added."""
        cell = record.cells.get(column := self.bound.get(port.name, ""))
        if isinstance(cell, Path) and cell.suffix.lower() in ARRAY_SUFFIXES:
            return arrays.read_file(cell, column).shape
        return cell.read().shape if isinstance(cell, StoredArray) else None

    def _from_cell(self, port: Port, cell: Cell, where: str) -> tuple[np.ndarray, dict[str, float]]:
        spec = self.recipe.input(port.name).image
        if isinstance(cell, Path) and cell.suffix.lower() not in ARRAY_SUFFIXES:
            from trtbuild.data import images

            if spec is None:
                raise InputError(
                    f"{where} is an image, but inputs.{port.name}.image does not say how to prepare it. "
                    "Add `image: {preset: torchvision}`, or the keys `resize`, `channels`, `divide`, `mean` and `std`."
                )
            frame, channels_first = shapes.image_frame(self.recipe, port)
            values, fit = images.load(cell, spec.as_fed, frame)
            return self._fitted(port, values.transpose(2, 0, 1) if channels_first else values, str(cell)), fit.facts
        is_whole = isinstance(cell, Path) or (isinstance(cell, StoredArray) and cell.is_whole_call)
        if isinstance(cell, Path | StoredArray):
            cell = arrays.read_file(cell, self.bound[port.name]) if isinstance(cell, Path) else cell.read()
            if spec and cell.dtype == np.uint8 and port.dtype != "uint8":
                raise InputError(
                    f"{where} holds raw pixels, but inputs.{port.name}.image is applied to image files only. "
                    "Save preprocessed floats, or give the image files."
                )
        elif isinstance(cell, str):
            try:
                cell = json.loads(cell.lower())
            except ValueError:
                raise InputError(f"{where}: {cell[:60]!r} is not a file, a number or a list of numbers.") from None
        return self._fitted(port, cell, where, is_whole), {}

    def _fitted(self, port: Port, value: Any, where: str, is_whole: bool = False) -> np.ndarray:
        """`value` in the input's type, with a batch axis where it lacks one."""
        try:
            given = np.asarray(value)
            with np.errstate(all="ignore"):
                array = np.asarray(given, dtype_named(port.dtype), order="C")
        except (ValueError, TypeError, OverflowError):
            raise InputError(f"{where}: the value for {port.name!r} is not a regular array of numbers.") from None
        if array.dtype.kind in "iub" and not np.array_equal(array, given):
            raise InputError(f"{where}: the values for {port.name!r} are not all {port.dtype}, which the input is.")
        if array.dtype.kind not in "iub" and not np.isfinite(array).all():
            raise InputError(f"{where}: the values for {port.name!r} hold NaN or infinity. Fix or remove that sample.")
        options = [array, array[None]] if is_whole else [array[None], array]
        batch = fixed_batch(self.ports)
        for option in options:
            if port.fits(option.shape) or (
                batch > 1 and option.shape[:1] == (1,) and port.fits((batch, *option.shape[1:]))
            ):
                return option
        if array.ndim == 0 and port.shape and set(port.shape[1:]) <= {1}:
            return array.reshape([1] * len(port.shape))
        raise InputError(
            f"{where}: a sample of shape [{listed(list(map(str, array.shape)))}] does not fit {port.name!r}, which is "
            f"{port}. Check the order of the axes; in one .npz or .npy the first axis counts samples."
        )


def fixed_batch(ports: list[Port]) -> int:
    """The batch size that the model was exported with, or 1 where it takes any."""
    first = (ports[0].shape or [1])[0] if ports else 1
    return first if isinstance(first, int) else 1


def _digest(cell: Path | StoredArray | str, dtype: str | None, record: Record) -> str:
    if isinstance(cell, StoredArray):
        return arrays.digest_of([arrays.as_fed(cell.read(), dtype)])
    if isinstance(cell, str):
        return files.sha256_of([cell.encode()])
    if not cell.is_file():
        raise InputError(f"{record.where}: there is no file {cell}. Paths in a list or table are relative to it.")
    return files.sha256_of_file(cell)
