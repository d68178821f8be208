"""The studies, tasks, plug-ins and cluster profiles that come with the package."""

from pathlib import Path

from scaling.errors import InputError
from scaling.io import storage

PACKAGE = Path(__file__).parent.parent


def shipped(folder: str) -> Path:
    """`experiments` or `launch`: inside an installed package, and beside it in a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder


def find_file(name: str, folder: str, suffix: str = ".yaml") -> str:
    """A file of the user's, or else the shipped one of that name, such as `quickstart` or `ideas/z_loss`."""
    if storage.exists(name) and not storage.is_folder(name):
        return storage.absolute(name)
    root = shipped(folder)
    paths = [*sorted(root.glob(f"*{suffix}")), *sorted(root.glob(f"ideas/*{suffix}"))]
    known = {path.relative_to(root).with_suffix("").as_posix(): str(path) for path in paths}
    if name not in known:
        raise InputError(f"{name} is neither a file nor one of the names shipped in {folder}/: {', '.join(known)}")
    return known[name]
