"""Opens the data set that `sps-triton score` is given, with the readers of Datasets."""

import glob
from pathlib import Path
from typing import Any

from .job import Data


def _readers(text_column: str) -> dict[str, tuple[str, dict[str, Any]]]:
    # Left to itself, pandas would turn a text such as "NA" or "007" into something else.
    table = {"converters": {text_column: str}, "keep_default_na": False}
    return {
        **dict.fromkeys((".jsonl", ".json", ".ndjson"), ("from_json", {})),
        ".parquet": ("from_parquet", {}),
        ".csv": ("from_csv", table),
        ".tsv": ("from_csv", {**table, "sep": "\t"}),
        ".txt": ("from_text", {"encoding": "utf-8-sig"}),
    }


def load(path: Path, text_column: str) -> Data:
    import datasets

    readers = _readers(text_column)
    if path.is_dir():
        try:
            return datasets.load_from_disk(path)
        except FileNotFoundError as error:
            raise ValueError(f"{path} is not a folder that save_to_disk wrote: name one file.") from error
        except IndexError as error:  # datasets saves an empty split in no file, and then cannot load it
            raise ValueError(f"{path} has a split with no examples: save it without that.") from error
    if not path.is_file():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    # The last suffix may be a compression's.
    known = [readers[suffix.lower()] for suffix in path.suffixes[-2:] if suffix.lower() in readers]
    if not known:
        raise ValueError(f"The name {path.name} does not say its format: end it in {', '.join(readers)}.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    reader, options = known[-1]
    try:
        data = getattr(datasets.Dataset, reader)(glob.escape(str(path.absolute())), **options)
    except (datasets.exceptions.DatasetsError, ValueError) as error:
        cause = str(error.__cause__ or error).strip()
        raise ValueError(f"{path} cannot be read as examples in UTF-8: {cause}") from error
    if reader == "from_csv" and "__index_level_0__" in data.column_names:
        raise ValueError(
            f"{path} has rows with more cells than its header. Separate cells with commas, or with tabs in a "
            ".tsv file, and quote a text that has that separator in it."
        )
    return data
