"""The demo's comparison over seeds and in both precisions, with and without the contrast.

    python benchmarks/demo_seeds.py OUT [--seeds 5]

The note names the median seed, from which `demo_picture.py` draws the README's picture.
"""

from harness import mean_and_range, parser_for, write_table

import foreseg
from foreseg.api.demo import SCENES, SETTINGS
from foreseg.data.scenes import write_scenes

METHODS = "baseline", "prelearn:visual=false:affinity=false", "prelearn"


def main() -> None:
    parser = parser_for(__doc__, "out")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    write_scenes(scenes := options.out / "scenes", **SCENES)

    rows, medians = [], []
    for precision in "fp32", "bf16":
        settings = SETTINGS | {"precision": precision, "seeds": options.seeds, "scored": "last"}
        runs = foreseg.benchmark(scenes, options.out / precision, method=METHODS, **settings)
        by_method = {name: [run for run in runs if run["method"] == name] for name in METHODS}
        for name, own in by_method.items():
            row = {"precision": precision, "method": f"`{name}`"}
            row |= {key: mean_and_range([run[key] for run in own]) for key in ("old", "new")}
            if name != "baseline":
                pairs = zip(own, by_method["baseline"], strict=True)
                leads = [run["new"] - baseline["new"] for run, baseline in pairs]
                row["lead on new"] = mean_and_range(leads)
            rows.append(row)
        medians.append(f"{leads.index(sorted(leads)[len(leads) // 2])} in {precision}")
    note = (
        f"Seeds: {options.seeds}. `prelearn`'s lead is the median at seed {' and '.join(medians)}."
    )
    write_table(options, rows, note=note)


if __name__ == "__main__":
    main()
