"""What the recipe's edits did to the model, as a manifest holds it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EditRecord:
    kind: str  # Its key in `model.edits`.
    summary: str
    classes: int | None = None  # Of NMS.
