"""Start-up time and peak memory of the data path: python benchmarks/startup.py ROWS

Writes a JSON Lines file of that many rows, opens it, checks every prompt, and draws shuffled prompts.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from covey.data.encoding import PromptEncoder
from covey.data.rows import open_rows
from covey.data.stream import PromptStream


def peak_megabytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    encoder = PromptEncoder(AutoTokenizer.from_pretrained(args.tokenizer), context=2048)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        with path.open("w") as file:
            for row in range(args.rows):
                prompt = f"A farm has {row} hens and buys {row % 97} more. How many hens does it have now?"
                print(json.dumps({"prompt": prompt, "answer": str(row + row % 97)}), file=file)
        before, start, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
        rows = open_rows(path)
        opened = time.perf_counter()
        stream = PromptStream(rows, encoder, shuffle=True, seed=0)
        checked, cpu = time.perf_counter(), time.process_time() - cpu
        stream.take(1000)
        figures = {
            "rows": args.rows,
            "file_mb": round(path.stat().st_size / 1e6),
            "read_s": round(opened - start, 1),
            "check_s": round(checked - opened, 1),
            "cpu_s": round(cpu, 1),
            "take_1000_s": round(time.perf_counter() - checked, 3),
            "peak_mb_before": before,
            "peak_mb": peak_megabytes(),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
