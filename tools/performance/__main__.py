"""Rewrites the manual's tables and plots from benchmarks/results/, or prints those results in full."""

import argparse

from tools.performance import TOPICS, details, pages

parser = argparse.ArgumentParser(prog="python -m tools.performance", description=__doc__)
parser.add_argument("--print", nargs="*", choices=TOPICS, help="print the full tables of these topics, or of all")
topics = parser.parse_args().print

if topics is None:
    for path, content in pages().items():
        path.write_text(content)
else:
    print("No figure was measured on an Intel GPU. They are from an NVIDIA H100, unless a topic says otherwise.")
    print("docs/performance.md gives the rest of the method.")
    for topic in topics or TOPICS:
        print(f"\n{details(topic)}")
