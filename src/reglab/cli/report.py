"""`reglab report`: rebuild the report from stored runs, finished or not."""

import argparse
from functools import partial
from pathlib import Path

from reglab.errors import Refusal

COMBINED_REPORT_DIRECTORY = Path("outputs/report")  # so that no sweep's own report is overwritten


def main(argv: list[str]) -> int:
    """Write the report files, print the report and return the exit status."""
    args = _build_parser().parse_args(argv)
    baseline, where = (_parse_options(flag, getattr(args, flag)) for flag in ("baseline", "where"))
    is_whole_sweep = len(args.paths) == 1 and not where
    out = args.out or (args.paths[0] if is_whole_sweep else COMBINED_REPORT_DIRECTORY)
    if out.is_file():
        raise Refusal(f"{out} is a file, but the output path must be a directory")

    from reglab.report.build import write_report
    from reglab.report.report_data import ReportOptions
    from reglab.report.terminal import print_markup, print_report
    from reglab.storage.directories import select_summaries

    report = write_report(
        args.paths, out, ReportOptions(baseline, args.conditions, where), args.figures
    )
    if args.format == "table":
        for summary in select_summaries(run.result.data_summary for run in report.collected.runs):
            print(f"Data: {summary}")
        if args.figures:
            print(f"Figures: {out / 'figures'}")
        print_report(report)
    else:
        print_markup(report, args.format)
    return 0


def _build_parser() -> argparse.ArgumentParser:
    description = "Rebuild the CSV files and report.html, and print the table and the verdict."
    parser = argparse.ArgumentParser(prog="reglab report", description=description)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="DIR", help="an output directory or a run directory")
    default_out = f"DIR, or {COMBINED_REPORT_DIRECTORY} for several, or with --where"
    add("--out", type=Path, help=f"the directory to write to (default: {default_out})")
    add_list = partial(add, nargs="+", action="extend", default=[])
    baseline_help = "the setting to compare with (default: the study's, or the least regularised)"
    add_list("--baseline", metavar="KEY=VALUE", help=baseline_help)
    conditions_help = "further options that define the problem and are never ranked, such as model"
    add_list("--conditions", metavar="KEY", help=conditions_help)
    add_list("--where", metavar="KEY=VALUE", help="include only the runs with these options")
    formats = ["table", "markdown", "latex"]
    add("--format", choices=formats, default="table", help="the printed format (default: table)")
    add("--figures", action="store_true", help="also write each figure as PDF and PNG, in figures/")
    return parser


def _parse_options(flag: str, texts: list[str]) -> dict[str, str]:
    options = {}
    for text in texts:
        key, _, options[key] = text.partition("=")
        if not key or not options[key]:
            raise Refusal(f"--{flag} takes KEY=VALUE, such as dropout=0, not {text}")
    return options
