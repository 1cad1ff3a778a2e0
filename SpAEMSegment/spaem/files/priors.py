"""Reading and writing prior files."""

from pathlib import Path
from typing import TYPE_CHECKING

from spaem.files.images import read_image
from spaem.files.read_errors import translate_read_errors
from spaem.files.writing import check_output, write_bytes

if TYPE_CHECKING:
    from spaem.model import Prior


def read_prior(path: Path | str) -> "Prior":
    """Return the prior in a `.npz`, or in any volume of probabilities, which is placed by its world coordinates."""
    from spaem.model import Prior

    path = Path(path)
    if path.suffix.lower() != ".npz":
        return Prior.from_volume(read_image(path))
    with translate_read_errors(path):
        content = path.read_bytes()
    return Prior.from_bytes(content, str(path))


def write_prior(path: Path | str, prior: "Prior") -> None:
    write_bytes(check_output(path, suffixes=[".npz"]), prior.to_bytes())
