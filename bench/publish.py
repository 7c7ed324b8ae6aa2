"""Prints the tables of docs/performance.md and draws its chart. Usage: python bench/publish.py FIGURES.json..."""

import json
import sys
from pathlib import Path

from fastresid.report.style import BLUE, GREY, grid, styled

SIZES = (1000, 100_000, 10_000_000)
CHART = {
    "Residuals, Bernoulli, against parallel Numba": ("modes_solved[bernoulli]", "numba"),
    "Residuals, Bernoulli, against hand-tuned Numba": ("modes_solved[bernoulli]", "tuned numba"),
    "Residuals, Bernoulli, against NumPy": ("modes_solved[bernoulli]", "numpy"),
    "Residuals, Poisson, against parallel Numba": ("modes_solved[poisson]", "numba"),
    "100,000 replicates, against a NumPy loop": ("summarize", "numpy"),
    "Comparing two fits, against pandas": ("compare[shuffled]", "pandas"),
    "The whole default check, against DHARMa": ("against_dharma", "DHARMa"),
    "VPC, against R's vpc": ("vpc", "R"),
}


def rival(figures):
    return next((key.removeprefix("speed-up over ") for key in figures if key.startswith("speed-up over ")), None)


def times(ratio):
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2g}x"


def cell(figures):
    name, time = rival(figures), f"{1000 * figures['seconds']:,.{1 if figures['seconds'] < 0.01 else 0}f}"
    return f"{time} ({times(figures[f'speed-up over {name}'])})" if name else time


def table(results, test):
    print("\n| case | reference | 1e3 | 1e5 | 1e7 | tenfold | difference | cold, s | warm, s | at 1e7, s | peak, MB |")
    print("|---" * 11 + "|")
    for case in dict.fromkeys(key.split("[")[1].rsplit("-", 1)[0] for key in results if key.startswith(test + "[")):
        small, _, large = rows = [results[f"{test}[{case}-{n}]"] for n in SIZES]
        differences = [row["difference"] for row in rows if "difference" in row]
        cells = [case, rival(small) or "-", *map(cell, rows), f"{large['seconds'] / large['seconds at a tenth']:.1f}"]
        cells.append(f"{max(differences):.0e}" if differences else "-")
        seconds = small["cold command seconds"], small["command seconds"], large["command seconds"]
        print(f"| {' | '.join(cells + [f'{x:.1f}' for x in seconds])} | {large['command megabytes']:,.0f} |")


@styled
def chart(results):
    ratios = [results[test][f"speed-up over {name}"] for test, name in CHART.values()]
    figure, ((axes,),) = grid(1, 1, "Speed-up on two CPU cores", (7, 2.6))
    bars = axes.barh(list(CHART), [r - 1 for r in ratios], left=1, color=[BLUE if r > 1 else GREY for r in ratios])
    axes.bar_label(bars, list(map(times, ratios)), padding=3)
    axes.set(xscale="log", xlim=(0.2, 400), xlabel="Their time over fastresid's")
    axes.set_xticks([1, 10, 100], ["1x", "10x", "100x"])
    axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    results = {key: value for path in sys.argv[1:] for key, value in json.loads(Path(path).read_text()).items()}
    for test in ("residuals", "verbs", "nlme_verbs"):
        table(results, test)
    chart(results).savefig(Path(__file__).parents[1] / "docs" / "speed.png", dpi=110)
