"""The truth about each record: a class, boxes or a mask, in the frame of the model's input."""

import contextlib
import json
import math
import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trtbuild.data import arrays, images, shapes, text
from trtbuild.data.feeding import Feeder
from trtbuild.data.records import ARRAY_SUFFIXES, Record, StoredArray, is_hidden
from trtbuild.support import files
from trtbuild.support.errors import InputError, nearest

IGNORED = 255  # In a mask, a pixel that counts for no class.


class Labels:
    def __init__(self, feeder: Feeder) -> None:
        self.feeder, self.source, self.settings = feeder, feeder.source, feeder.recipe.validation
        self.column = self.source.column(self.settings.label_column)
        self.location = Path(self.settings.labels) if self.settings.labels else None
        if self.location and not self.location.exists():
            raise InputError(f"validation.labels: there is no {self.location}.")
        self.names: list[str] = []  # Of the classes, by index, once a label has been read that tells them.

    def of(self, record: Record) -> Any:
        """By the metric: a class, rows of (x1, y1, x2, y2, class, is a crowd), a mask, a picture or a number."""
        if self.settings.metric == "map":
            return self._boxes(record)
        if self.settings.metric == "miou":
            return self._mask(record)
        if self.settings.metric in ("top1", "top5"):
            return self._class(record)
        if self.settings.metric == "psnr":
            return self._sharp(record)
        if self.settings.metric == "perplexity":
            return self._tokens(record)
        if self.settings.metric == "spearman":
            return self._number(record)
        return self._for_callable(record)

    def _for_callable(self, record: Record) -> Any:
        """What the metric that reads such labels would get, and otherwise the label as it is."""
        if self.location and self.location.is_dir():
            has_mask = self._beside(self._picture(record)[0], ".png").exists()
            return self._mask(record) if has_mask else self._boxes(record)
        if self.location and self.location.suffix.lower() == ".json":
            return self._boxes(record)
        if not self.column and not (self.source.folder and Path(record.where).parent != self.source.folder):
            return None
        if isinstance(label := self._raw(record), str):
            if self._classes or label.strip().isdecimal():
                return self._class(record)
            with contextlib.suppress(ValueError):
                return float(label)
        return label

    def _number(self, record: Record) -> float:
        try:
            if math.isfinite(number := float(np.asarray(label := self._raw(record)).item())):
                return number
        except (ValueError, TypeError):
            pass
        raise InputError(f"{record.where}: the label {str(label)[:60]!r} is not a number, which spearman needs.")

    def _tokens(self, record: Record) -> np.ndarray:
        """The text is its own label. Padding is -1."""
        feed = self.feeder.feed(record)
        if (name := text.token_input(feed)) is None:
            raise InputError("validation.metric: perplexity needs an input of tokens, as [batch, tokens] integers.")
        counted = text.is_text(feed[text.text_input(feed) or name])[:, -feed[name].shape[1] :]
        return np.where(counted, feed[name].astype(np.int64), -1)

    def _sharp(self, record: Record) -> np.ndarray:
        cell = record.cells.get(self.column) if self.column else None
        if isinstance(cell, StoredArray):
            return cell.read()
        if isinstance(cell, Path) and cell.suffix.lower() in ARRAY_SUFFIXES:
            return arrays.read_file(cell, str(self.column))
        if not isinstance(cell, Path):
            image = self._picture(record)[0]
            cell = next(filter(Path.exists, [self._beside(image, image.suffix)]), self._beside(image, ".png"))
        order = next((each.image.channels for each in self.feeder.recipe.inputs.values() if each.image), "rgb")
        pixels = np.atleast_3d(np.asarray(images.decode(cell).convert("L" if order == "gray" else "RGB")))
        return np.ascontiguousarray(pixels[..., :: -1 if order == "bgr" else 1])

    def _raw(self, record: Record) -> Any:
        cell = record.cells.get(self.column) if self.column else None
        if isinstance(cell, StoredArray):
            return cell.read()
        if not self.column and self.source.folder:
            *folders, _ = Path(record.where).relative_to(self.source.folder).parts
            cell = folders[0] if folders else None
        if cell is None or cell == "":
            raise InputError(
                f"validation.metric needs labels, and {record.where} has none. Use a folder for each class, a "
                f"{self.settings.label_column!r} column, or a label after each path; or remove validation.metric."
            )
        return cell

    def _class(self, record: Record) -> int:
        label = self._raw(record)
        word = str(label.item() if isinstance(label, np.ndarray) and label.size == 1 else label).strip()
        if word.lower() in self._classes:
            return self._classes[word.lower()]
        if re.fullmatch(r"\d+\.?\d*(e\+?\d{1,2})?", word.lower()) and float(word).is_integer():  # As savetxt writes it.
            return int(float(word))
        hint = nearest(word, self._classes) if self._classes else " Set validation.labels to a file of class names."
        raise InputError(f"{record.where}: the label {word[:60]!r} is not a class index or a known class.{hint}")

    @cached_property
    def _classes(self) -> dict[str, int]:
        """From a file of names, one a line; or from the sorted class folders, as torchvision numbers them."""
        if self.location:
            self.names = [line.strip() for line in files.read_text(self.location).splitlines() if line.strip()]
            lines = [name.lower() for name in self.names]
            by_first_word = {line.split()[0]: index for index, line in enumerate(lines)}
            return by_first_word | {line: index for index, line in enumerate(lines)}
        if self.column or not self.source.folder:
            return {}
        names = sorted(
            each.name for each in os.scandir(self.source.folder) if each.is_dir() and not is_hidden(each.name)
        )
        self.names = [] if all(map(str.isdecimal, names)) else names
        return {name.lower(): index for index, name in enumerate(self.names)}

    def _picture(self, record: Record) -> tuple[Path, images.Fit]:
        for port in self.feeder.ports:
            spec, file = (
                self.feeder.recipe.input(port.name).image,
                record.cells.get(self.feeder.bound.get(port.name, "")),
            )
            if spec and isinstance(file, Path):
                return file, images.Fit.of(
                    images.decode(file).size, shapes.image_frame(self.feeder.recipe, port)[0], spec
                )
        raise InputError(f"validation.metric: {self.settings.metric} needs image files, and {record.where} has none.")

    def _beside(self, image: Path, suffix: str) -> Path:
        """The image's label file: in validation.labels, or where YOLO keeps it, in `labels` in place of `images`."""
        if self.location:
            inside = image.relative_to(self.source.folder) if self.source.folder else Path(image.name)
            return (self.location / inside).with_suffix(suffix)
        head, found, tail = image.as_posix().rpartition("/images/")
        if not found or not Path(head, "labels").is_dir():
            raise InputError(f"Set validation.labels: there is no `labels` folder for {image}.")
        return Path(head, "labels", tail).with_suffix(suffix)

    def _boxes(self, record: Record) -> np.ndarray:
        image, fit = self._picture(record)
        if self.location and self.location.is_file():
            if image.name not in self._coco:
                raise InputError(f"{self.location} has no image named {image.name!r}. Check validation.labels.")
            boxes = np.array(self._coco[image.name], np.float64).reshape(-1, 6)
        else:
            boxes = _yolo_boxes(self._beside(image, ".txt"), fit.original)
        boxes[:, :4] = boxes[:, :4] * np.tile(np.divide(fit.resized, fit.original), 2) + np.tile(fit.corner, 2)
        return boxes

    @cached_property
    def _coco(self) -> dict[str, list[list[float]]]:
        """Boxes by file name. Categories are numbered in the order of their ids, as detectors' heads are."""
        assert self.location is not None
        try:
            content = json.loads(files.read_text(self.location))
            named = sorted((each["id"], str(each.get("name", each["id"]))) for each in content["categories"])
            index, self.names = {number: place for place, (number, _) in enumerate(named)}, [name for _, name in named]
            by_image = defaultdict(list)
            for each in content["annotations"]:
                x, y, width, height = each["bbox"]
                by_image[each["image_id"]].append(
                    [x, y, x + width, y + height, index[each["category_id"]], each.get("iscrowd", 0)]
                )
            return {Path(each["file_name"]).name: by_image[each["id"]] for each in content["images"]}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.location} is not COCO JSON with images, annotations and categories: {error}."
            ) from None

    def _mask(self, record: Record) -> np.ndarray:
        cell = record.cells.get(self.column) if self.column else None
        if isinstance(cell, StoredArray):
            return cell.read()
        image, fit = self._picture(record)
        mask = images.decode(cell if isinstance(cell, Path) else self._beside(image, ".png"))
        if len(mask.getbands()) > 1:
            raise InputError(
                f"The mask of {image} is in colour. Save masks as gray or palette images of class indices."
            )
        indices = np.asarray(mask.resize(fit.resized, Image.Resampling.NEAREST)).astype(np.int16)
        is_black_and_white = mask.mode == "L" and set(np.unique(indices)) <= {0, 255}
        return fit.place(indices.clip(0, 1) if is_black_and_white else indices, IGNORED)


def _yolo_boxes(file: Path, size: images.Size) -> np.ndarray:
    """Lines of `class x y width height`, as shares of the picture. By YOLO's custom, no file means no objects."""
    boxes = []
    for number, line in enumerate(files.read_text(file).splitlines() if file.exists() else [], 1):
        if line.strip():
            try:
                label, *numbers = map(float, line.split())
                if len(numbers) > 4:  # A segmenter's outline.
                    outline = np.reshape(numbers, (-1, 2))
                    numbers = [*(outline.max(axis=0) + outline.min(axis=0)) / 2, *np.ptp(outline, axis=0)]
                x, y, width, height = numbers
            except ValueError:
                raise InputError(
                    f"{file}, line {number} is not `class x y width height`, or a class and an outline."
                ) from None
            boxes.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0])
    return np.array(boxes, np.float64).reshape(-1, 6) * [*size, *size, 1, 1]
