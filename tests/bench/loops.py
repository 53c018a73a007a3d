"""False alarms of the loop watch, on real files: python -m tests.bench.loops FOLDER..."""

import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

from proxy.chat.loops import LoopWatch

KINDS = {
    "code": (".py", ".js", ".c", ".h", ".css", ".html"),
    "data": (".json", ".csv", ".tsv", ".xml", ".yaml", ".svg", ".dat"),
    "prose": (".md", ".rst", ".txt", "METADATA"),
}
BYTES_OF_A_KIND, LONGEST_REPLY = 10_000_000, 400_000
SHORTEST = 3000  # bytes, below which nothing could count as a loop
# Digits and punctuation come one at a time, which is the worst case.
TOKEN = re.compile(r" ?[A-Za-z]{1,8}|\s{1,16}|.", re.DOTALL)

paths = sorted(path for folder in sys.argv[1:] for path in Path(folder).rglob("*"))
random.Random(1).shuffle(paths)
alarms = []
for kind, endings in KINDS.items():
    totals = Counter()
    for path in (each for each in paths if each.name.endswith(endings) and each.is_file()):
        text = path.read_text(errors="replace")[:LONGEST_REPLY]
        if len(text) >= SHORTEST:
            tokens, began = TOKEN.findall(text), time.process_time()
            alarms += [path] * any(map(LoopWatch().feed, tokens))
            seconds = time.process_time() - began
            totals.update(files=1, size=len(text), tokens=len(tokens), seconds=seconds)
        if totals["size"] >= BYTES_OF_A_KIND:
            break
    cost = totals["seconds"] / max(totals["tokens"], 1) * 1e6
    print(f"{kind}: {totals['files']} files, {totals['size'] / 1e6:.1f} MB, {cost:.1f} µs a token")
print(f"{len(alarms)} false alarms", *alarms, sep="\n")
sys.exit(bool(alarms))
