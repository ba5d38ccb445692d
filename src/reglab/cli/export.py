"""`reglab export`: write a run's model as a single ONNX file."""

from importlib.util import find_spec

from reglab.cli.arguments import create_run_parser, print_data_summary, resolve_run
from reglab.errors import Refusal

REQUIRED_PACKAGES = ("onnx", "onnxscript")


def main(arguments: list[str]) -> int:
    """Run the command and return its exit code."""
    description = "Export a run to ONNX, with its preprocessing and a dynamic batch size."
    out_help = "the .onnx file (default: model.onnx in the run directory)"
    parser = create_run_parser("export", description, out_help)
    uint8_help = "accept images as uint8 instead of floats in [0, 1]"
    parser.add_argument("--uint8", action="store_true", help=uint8_help)
    args = parser.parse_args(arguments)
    if missing := [name for name in REQUIRED_PACKAGES if not find_spec(name)]:
        raise Refusal(f"export needs the extra reglab[export]: pip install {' '.join(missing)}")
    run = resolve_run(args, [], ".onnx")
    print_data_summary(run)

    from reglab.inference.exporting import export_onnx, get_runtime_name
    from reglab.inference.model import load_run_model

    path = args.out or run.directory.path / "model.onnx"
    relative_error = export_onnx(load_run_model(run), path, args.uint8)
    print(f"Wrote {path}. {get_runtime_name()} agrees with PyTorch to {relative_error:.1e}.")
    return 0
