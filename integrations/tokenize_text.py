"""Cuts a text into blocks of tokens, as the data set of train_trainer.py and train_accelerate.py.

python tokenize_text.py --tokenizer distilbert/distilgpt2 book.txt data/book
"""

import argparse
from pathlib import Path

from datasets import Dataset, DatasetDict
from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2", help="default: %(default)s")
    parser.add_argument("--block", type=int, default=64, help="tokens in an example (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists: choose a new folder")
    if arguments.block < 2:
        parser.error("--block must be at least 2")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8: {error}")

    tokens = AutoTokenizer.from_pretrained(arguments.tokenizer)(text, verbose=False)["input_ids"]
    size = arguments.block
    blocks = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]
    if len(blocks) < 10:
        parser.error(f"the text has {len(tokens)} tokens: give one of at least {10 * size}")
    cut = len(blocks) - len(blocks) // 10
    splits = {"train": blocks[:cut], "validation": blocks[cut:]}
    data = {name: Dataset.from_dict({"input_ids": ids, "labels": ids}) for name, ids in splits.items()}
    DatasetDict(data).save_to_disk(arguments.output)


if __name__ == "__main__":
    main()
