"""Prints the real acceptance of drafts on trained weights, for docs/performance.md.

    python scripts/measure_acceptance.py

Decoding is greedy, in float32, with a fixed draft length, so the counts do not depend on speed.
"""

from pathlib import Path

import mlx_qnext as qn

DFLASH2 = Path(__file__).parents[1] / "tests" / "data" / "demo-dflash2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SKILLS = [
    "What are you?",
    "My name is Ada.",
    "Repeat: the red cat",
    "Replace cat with dog: the red cat",
    "What is 23 + 45?",
]
FILE = '''def read_scores(path):
    """Read one name and one score from each line of a file."""
    scores = {}
    with open(path) as file:
        for line in file:
            name, score = line.split(",")
            scores[name] = float(score)
    return scores


def best_student(scores):
    """Return the name with the highest score."""
    return max(scores, key=scores.get)
'''
EDITS = [
    f"```python\n{FILE}```\n\n{change} Write the whole file again, and nothing else."
    for change in (
        "Rename the function `read_scores` to `load_scores`.",
        "Change the separator from a comma to a semicolon.",
        "Change `float` to `int`.",
    )
]


def report(label: str, model: str, questions: list[str], length: int, **options: object) -> None:
    """If the model has a drafter with weights, lookup is left out."""
    with qn.load(model, dtype="float32", speculate=length, **options) as engine:
        engine.speculator.uses_lookup = not engine.speculator.draft_model
        chats = ([{"role": "user", "content": question}] for question in questions)
        usages = [engine.chat(x, temperature=0, max_tokens=128).usage for x in chats]
        tokens, drafts, accepted = (
            sum(getattr(usage, f"{kind}_tokens") for usage in usages)
            for kind in ("completion", "draft", "accepted")
        )
        per_pass = tokens / engine.scheduler.steps
    print(
        f"| {label} | {length} | {accepted} of {drafts} | {tokens} | {per_pass:.2f} |", flush=True
    )


if __name__ == "__main__":
    for length in (1, 3):
        report("`demo`'s MTP head", "demo", SKILLS, length)
    report("`demo`'s DFlash 2", "demo", SKILLS, 7, draft=DFLASH2)
    report("Lookup, SmolLM2 editing a file", SMOL, EDITS, 15)
