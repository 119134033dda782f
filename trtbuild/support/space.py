"""Telling a full temporary folder from the failures that it causes, which other programs report in their own words."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtbuild.device.supervisor import has_room
from trtbuild.support.errors import NO_SPACE, InputError, TrtbuildError


@contextmanager
def writing_temporary(folder: Path) -> Iterator[None]:
    """For work that writes in the temporary `folder`, which must still be there when the work has failed."""
    try:
        yield
    except (OSError, TrtbuildError) as error:
        if not _names_it(error, folder) and has_room(folder):
            raise
        raise no_space() from error


def no_space() -> InputError:
    return InputError(
        f"The temporary folder {tempfile.gettempdir()} has no space left. It needs about three times the model's "
        "size. Free some space there, or set TMPDIR to a folder on another disk."
    )


def _names_it(error: BaseException | None, folder: Path) -> bool:
    if isinstance(error, OSError):
        return error.errno in NO_SPACE and Path(error.filename or folder).is_relative_to(folder)
    return error is not None and _names_it(error.__cause__, folder)
