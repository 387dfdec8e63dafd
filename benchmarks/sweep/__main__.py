"""Run real architectures on 3 CPU ranks against the untouched models, and write docs/models.md."""

import argparse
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


def chosen(suite: Suite, names: list[str]) -> Suite:
    cases = [case for case in suite.cases if any(name.lower() in case.name.lower() for name in names)]
    return replace(suite, cases=cases)


def run(suite: Suite, pool: RankPool) -> dict[str, list[Result]]:
    """Each case's result under each pass. A case that raises has none."""
    results: dict[str, list[Result]] = {}
    for case in suite.cases:
        try:
            results[case.name] = [worst(ranks) for ranks in zip(*pool.run(measure, case, suite.passes))]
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
    names = parser.parse_args().names
    if unknown := [name for name in names if not any(chosen(suite, [name]).cases for suite in SUITES)]:
        parser.error(f"no model's name contains {unknown[0]!r}")
    if not names and (missing := autoencoders.missing()):
        sys.exit(f"these autoencoders have a Conv3d, but no case: {', '.join(missing)}")

    suites = [chosen(suite, names) for suite in SUITES] if names else SUITES
    with RankPool(RANKS, device="cpu", timeout=120) as pool:
        results = [run(suite, pool) for suite in suites]
    if not names:
        table.write(suites, results)
    rows = {name: row for suite in results for name, row in suite.items()}
    if wrong := [name for name, row in rows.items() if not row or any(result.is_wrong for result in row)]:
        sys.exit(f"wrong or failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
