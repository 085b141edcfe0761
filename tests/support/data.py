"""Synthetic data in the layout of `data.dir`."""

import csv
import json


def mmlu_rows(subject, count):
    return [
        [f"What is {subject} number {n}?", "None", "two\nlines", 'a "b", c', "é", "ABCD"[n % 4]]
        for n in range(count)
    ]


def hellaswag_rows(count):
    return [
        {
            "activity_label": "Rowing",
            "ctx": f"Boat {n}",
            "label": n % 2,
            "endings": ["sinks fast.", "floats on."],
        }
        for n in range(count)
    ]


def write_data(folder, subjects=("art", "law"), questions=10, stories=26):
    for split, count in (("dev", 5), ("test", questions)):
        (folder / "mmlu" / split).mkdir(parents=True)
        for subject in subjects:
            with (folder / "mmlu" / split / f"{subject}_{split}.csv").open(
                "w", newline="", encoding="utf-8"
            ) as file:
                csv.writer(file).writerows(mmlu_rows(f"{subject} {split}", count))
    (folder / "hellaswag").mkdir()
    lines = "".join(json.dumps(row) + "\n" for row in hellaswag_rows(stories))
    (folder / "hellaswag" / "hellaswag_val.jsonl").write_text(lines)
    return folder
