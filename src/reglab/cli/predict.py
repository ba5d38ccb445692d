"""`reglab predict`: apply a run's model to new tables, images or arrays."""

from pathlib import Path

from reglab.cli import arguments
from reglab.errors import Refusal
from reglab.files import write_text


def main(argv: list[str]) -> int:
    """Run the command and return its exit code."""
    description = "Apply a run to new samples, preprocessed as they were in training."
    out_help = "write to this .csv file instead of stdout"
    parser = arguments.create_run_parser("predict", description, out_help)
    inputs_help = "a table, an image, a directory of images, an .npz file with x, or an .npy file"
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help=inputs_help)
    format_help = "csv adds the probability of every class (default: table)"
    parser.add_argument("--format", choices=["table", "csv"], default="table", help=format_help)
    samples_help = "Monte Carlo dropout: report the mean and standard deviation of N passes"
    parser.add_argument("--samples", type=int, metavar="N", help=samples_help)
    parser.add_argument("--seed", type=int, default=0, help="dropout mask seed (default: 0)")
    arguments.add_table_arguments(parser)
    args = parser.parse_intermixed_args(argv)
    if args.samples is not None and args.samples < 2:
        raise Refusal(f"--samples must be at least 2, got {args.samples}")
    run = arguments.resolve_run(args, args.inputs, ".csv")
    arguments.print_data_summary(run)

    from reglab.inference.formatting import build_prediction_rows, format_csv, format_table
    from reglab.inference.inputs import read_input_files
    from reglab.inference.model import load_run_model

    model = load_run_model(run)
    id_columns, x = read_input_files(model, args.inputs, sheet=args.sheet, encoding=args.encoding)
    prediction = model.predict(x, args.samples, args.seed, id_columns["input"])
    is_table = args.format == "table" and not args.out
    rows = build_prediction_rows(id_columns, prediction, model.task, brief=is_table)
    text = format_table(rows) if is_table else format_csv(rows)
    if args.out:
        write_text(args.out, text)
    else:
        print(text, end="")
    return 0
