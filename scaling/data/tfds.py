"""TensorFlow Datasets, by name or folder. ArrayRecord and Parquet copies are read without TensorFlow."""

import contextlib
import importlib.util
import posixpath
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
import tensorflow_datasets.text

from scaling.errors import InputError
from scaling.io import storage

# Otherwise TFDS asks Google's bucket about each dataset, and waits for credentials on a machine that is offline.
tfds.core.utils.gcs_utils._is_gcs_disabled = True


def open_dataset(name: str, folder: str) -> tfds.core.DatasetBuilder:
    """A name that is not yet in TFDS's data folder (TFDS_DATA_DIR) is downloaded and prepared there."""
    path = storage.resolve(name, folder)
    try:
        if storage.exists(storage.join(path, "dataset_info.json")):
            return tfds.builder_from_directory(path)
        if name.startswith(("/", ".", "~")) or not storage.is_local(name):
            raise InputError(f"{path} holds no dataset_info.json: name the folder of one version, as in c4/en/3.1.0")
        builder = tfds.builder(name)
        if not builder.is_prepared():
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(file_format="array_record")
        return builder
    except InputError:
        raise
    except Exception as error:  # TFDS and each dataset's builder have error classes of their own
        raise InputError(f"cannot open the TFDS dataset {name!r}: {str(error).strip().splitlines()[0]}") from error


def _split_info(builder: tfds.core.DatasetBuilder, split: Any) -> Any:
    try:
        return builder.info.splits[split]
    except (KeyError, ValueError, AssertionError) as error:
        raise InputError(f"{builder.name} has no split {split!r}; it has {', '.join(builder.info.splits)}") from error


def divide(builder: tfds.core.DatasetBuilder, split: str, part_bytes: int) -> tuple[list[Any], dict[str, int]]:
    """Divides a split into equal parts. Also returns the size of each file that the split uses."""
    info = _split_info(builder, split)
    used = {posixpath.basename(instruction.filename) for instruction in info.file_instructions}
    sizes = {name: size for name, size in storage.files_under(builder.data_dir).items() if name in used}
    count = min(info.num_examples, -(-sum(sizes.values()) // part_bytes))
    return tfds.even_splits(split, count) if count > 1 else [split], sizes


def rows(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[dict[str, Any]]:
    """The examples of a split such as `train` or `train[:10%]`, in plain Python values."""
    count = _split_info(builder, split).num_examples
    if builder.info.file_format in tfds.core.FileFormat.with_random_access():
        source = builder.as_data_source(split)
        for start in range(0, count, 256):
            yield from map(_plain, source.__getitems__(list(range(start, min(count, start + 256)))))
    elif importlib.util.find_spec("tensorflow"):
        yield from map(_plain, tfds.as_numpy(builder.as_dataset(split)))
    else:
        raise InputError(
            f"{builder.data_dir} is stored as TFRecord, which only TensorFlow reads: install tensorflow-cpu, "
            "or prepare the dataset with --file_format=array_record"
        )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
