"""`ppm export`."""

from pathlib import Path

from ppm_lightning.cli.arguments import CommandLine
from ppm_lightning.cli.messages import CHECKPOINT_HELP, make_missing_checkpoint_error, shorten_path
from ppm_lightning.console import print_message
from ppm_lightning.models.export import export_onnx
from ppm_lightning.parser import build_command_parser
from ppm_lightning.training.run_directory import BEST, REFIT, find_checkpoint
from ppm_lightning.training.stored_run import StoredRun


def run(command: str, arguments: list[str]) -> None:
    parser, line = build_command_parser(command), CommandLine(arguments)
    parser.description = (
        "If the run used classes of your own, name them again with --model.backbone, --model.sharing or --model.tasks."
    )
    parser.add_argument("--ckpt_path", type=str | None, help=CHECKPOINT_HELP)
    parser.add_argument("--output", default="model.onnx", help="The .onnx file. A .json file is written beside it.")
    for name in ("backbone", "sharing", "tasks"):
        parser.add_argument(f"--model.{name}", help="The import paths that the checkpoint may use.")
    options = parser.parse_args(arguments)
    if not options.ckpt_path:
        raise make_missing_checkpoint_error(command)
    path, output = find_checkpoint(options.ckpt_path, REFIT, BEST), Path(options.output).expanduser()
    predictor = StoredRun.open(path).load_predictor(line.classes, "cpu")
    description_path = export_onnx(predictor.network, predictor.preprocessor, predictor.tasks, output)
    print_message(f"Wrote {shorten_path(output)} and {description_path.name}, from {path.name}.")
