"""`reglab evaluate`: score a run on its original data or on new data, overall and per class."""

from pathlib import Path

from reglab.cli.arguments import add_table_arguments, create_run_parser, resolve_run
from reglab.errors import Refusal
from reglab.files import write_text


def main(arguments: list[str]) -> int:
    """Run the command and return its exit code."""
    description = "Score a run, with per-class metrics and a confusion matrix."
    out_help = "also write the metrics and the matrix to this .csv file"
    parser = create_run_parser("evaluate", description, out_help)
    data_help = "a table, an .npz file, or labelled images in a directory (default: the run's data)"
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA", help=data_help)
    split_help = "the split to score (default: test, or all of DATA)"
    parser.add_argument("--split", choices=["train", "val", "test"], help=split_help)
    parser.add_argument("--root", type=Path, help="new path of the run's data, if it has moved")
    add_table_arguments(parser)
    args = parser.parse_intermixed_args(arguments)
    if args.data and args.root:
        raise Refusal("--root relocates the run's original data: pass --root or DATA, not both")
    run = resolve_run(args, [path for path in (args.data, args.root) if path], ".csv")

    from reglab.inference import formatting, inputs, scoring
    from reglab.inference.model import load_run_model

    model = load_run_model(run)
    title = args.data or args.split or "test"
    if args.data:
        file_options = {"sheet": args.sheet, "encoding": args.encoding}
        samples = inputs.load_external_samples(model, args.data, args.split, **file_options)
    else:
        samples = inputs.load_run_samples(model, run, args.split or "test", args.root)
    scores = scoring.score_samples(run, model, samples)

    text = formatting.format_scores(scores, run.data_summary_line)
    print(f"{title}: {len(samples.y):,} samples  {text}", end="")
    if args.out:
        write_text(args.out, formatting.format_csv(formatting.build_score_rows(scores)))
    return 0
