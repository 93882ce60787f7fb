import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tools import performance
from tools.cards import column
from tools.performance.cards import COLUMNS
from tools.performance.results import FOLDER

if __name__ == "__main__":
    found = {}
    for title, (card, count) in COLUMNS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found[title] = pool.submit(column, card, count).result()
    (FOLDER / "cards.json").write_text(json.dumps(found, indent=1) + "\n")
    for page, content in performance.pages().items():
        page.write_text(content)
