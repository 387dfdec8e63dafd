"""Run real architectures on 3 CPU ranks against the untouched models, and update the manual."""

import argparse
import math
import sys
from dataclasses import replace

import autoencoders
import backbones
import denoisers
import segmentation
import table
from cases import Suite
from measuring import RANKS, Result, measure, worst

from surgery import RankPool
from surgery.launch.pool import RankError

SUITES = [autoencoders.SUITE, segmentation.SUITE, denoisers.SUITE, backbones.SUITE]
GRID = {"height": 2, "width": 2}


def chosen(suite: Suite, names: list[str]) -> Suite:
    cases = [case for case in suite.cases if any(name.lower() in case.name.lower() for name in names)]
    return replace(suite, cases=cases)


def run(suite: Suite, pool: RankPool, mesh: dict[str, int] | None) -> dict[str, list[Result]]:
    """Each case's result under each pass. A case that raises has none."""
    results: dict[str, list[Result]] = {}
    for case in suite.cases:
        try:
            results[case.name] = [worst(ranks) for ranks in zip(*pool.run(measure, case, suite.passes, mesh))]
        except RankError as error:
            results[case.name] = []
            print(error, file=sys.stderr)
        print(table.row(case.name, results[case.name]), flush=True)
        for name, result in zip(suite.passes, results[case.name]):
            for (path, operation), count in result.gathers.items():
                print(f"  {name} gathered {count}x for {operation} in {path}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python benchmarks/sweep", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="run only the rows that contain one of these, and write nothing"
    )
    parser.add_argument(
        "--grid", action="store_true", help="run the convolutional models on a 2 x 2 mesh, and write nothing"
    )
    options = parser.parse_args()
    names, mesh = options.names, GRID if options.grid else None
    if unknown := [name for name in names if not any(chosen(suite, [name]).cases for suite in SUITES)]:
        parser.error(f"no model's name contains {unknown[0]!r}")
    if not names and (missing := autoencoders.missing()):
        sys.exit(f"these autoencoders have a Conv3d, but no case: {', '.join(missing)}")

    suites = [chosen(suite, names) for suite in SUITES] if names else SUITES
    if mesh:
        suites = [
            replace(suite, passes=["patch_conv3d"]) for suite in suites if "patch_conv3d" in suite.passes
        ]
    with RankPool(math.prod(mesh.values()) if mesh else RANKS, device="cpu", timeout=120) as pool:
        results = [run(suite, pool, mesh) for suite in suites]
    if not names and not mesh:
        table.write(suites, results)
    rows = {name: row for suite in results for name, row in suite.items()}
    if wrong := [name for name, row in rows.items() if not row or any(result.is_wrong for result in row)]:
        sys.exit(f"wrong or failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
