"""`ppm study` and `ppm outcome`, which share their workers and their storage."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ppm_lightning.console import print_message, print_table
from ppm_lightning.errors import UserError
from ppm_lightning.parser import build_command_parser
from ppm_lightning.startup import suspend_gc
from ppm_lightning.study import workers


def run(command: str, arguments: list[str]) -> None:
    parser = build_command_parser(command)
    parser.add_argument("file", type=Path, help="The YAML file that describes it.")
    parser.add_argument(
        "--output", type=Path | None, help="The directory for its results. By default lightning_logs/FILE."
    )
    parser.add_argument("--workers", type=int, default=1, help="The number of trials that run in parallel.")
    parser.add_argument("--storage", type=str | None, help="A postgresql:// URL, to share the work between machines.")
    parser.add_argument("--dry-run", action="store_true", help="Only check the file and count the trials.")
    args = parser.parse_args(arguments)
    if args.workers < 1:
        raise UserError(f"--workers must be at least 1; got {args.workers}.")
    run_command, job_module = {
        "study": (_run_study, "study.trial"),
        "outcome": (_run_outcome_comparison, "outcome.trial"),
    }[command]
    if not args.dry_run:
        # The server imports in parallel with this process.
        workers.start_fork_server(f"ppm_lightning.{job_module}")
    output_directory = args.output or Path("lightning_logs") / f"{command}_{args.file.stem}".removeprefix("study_")
    run_command(args.file, output_directory, args)
    if not args.dry_run:
        print_message(f"Wrote results.csv in {output_directory}. Next: ppm report {output_directory}")


def _run_study(file: Path, output_directory: Path, args: Any) -> None:
    with suspend_gc():
        from ppm_lightning.study.results import Results
        from ppm_lightning.study.runner import StudyRunner
        from ppm_lightning.study.spec import StudySpec

    spec = StudySpec.read(file)
    runner = StudyRunner(spec)
    if search := spec.search_spec:
        amounts = {"trials": search.trials, "minutes": search.minutes}
        budget = " or ".join(f"{amount:g} {unit}" for unit, amount in amounts.items() if amount)
        print_message(f"The search has a budget of {budget}; trials count for each log and task set.")
    else:
        print_message(f"The study has {len(runner.plan.configs):,} trials.")
    if len(config_files := spec.config or []) > 1:
        names = " and then ".join(Path(path).name for path in config_files)
        print_message(
            f"`config` is no axis: every trial gets {names}. To compare options, list their values under `grid`."
        )
    if args.dry_run:
        for name, values in runner.plan.format_axes().items():
            print_message(f"  {name}: {values}")
        return
    with _open_queue(runner, output_directory, args) as (storage, queue):
        try:
            runner.run(queue, output_directory, args.workers)
        finally:
            results = Results(storage.load_trials(), storage.record.user_attrs)
            results.write(output_directory)

    print_message(results.format_state_counts())
    if results.table.empty or results.best.empty:
        raise UserError(f"No trial completed. {output_directory / 'trials.csv'} gives the reasons.")
    print_message("The best checkpoints by validation loss, and their configs for `ppm fit --config`:")
    for best in results.best.itertuples():
        config = results.get_trials(best).nsmallest(1, "value")["point"].item()
        checkpoint = best.checkpoint if isinstance(best.checkpoint, str) else "not kept"
        print_message(f"  {config.study}: {best.backbone} with {best.mto}, {checkpoint}")
        if config_path := runner.write_config(config, output_directory):
            print_message(f"    {config_path}")


def _run_outcome_comparison(file: Path, output_directory: Path, args: Any) -> None:
    with suspend_gc():
        from ppm_lightning.outcome.results import METRICS, build_summary_table, write_results
        from ppm_lightning.outcome.runner import OutcomeRunner
        from ppm_lightning.outcome.spec import OutcomeSpec

    runner = OutcomeRunner(OutcomeSpec.read(file))
    print_message(f"The comparison has {len(runner.configs):,} trials.")
    if args.dry_run:
        return
    with _open_queue(runner, output_directory, args) as (storage, queue):
        try:
            runner.run(queue, output_directory, args.workers)
        finally:
            folds = write_results(storage.load_trials(), output_directory)
        missing = queue.total - len(queue.load_completed_keys())

    summary = build_summary_table(folds)[["log", "classifier", *METRICS]]
    print_message("Means over the prediction points:")
    print_table(["Log", "Classifier", *METRICS.values()], summary.to_numpy())
    if missing:
        raise UserError(f"{missing:,} trials failed, for the reasons above. The same command retries them.")


@contextmanager
def _open_queue(runner: Any, output_directory: Path, args: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the storage and the queue of the runner's remaining trials."""
    from ppm_lightning.study.storage import open_storage

    with open_storage(output_directory, args.storage, runner.spec.name) as storage:
        queue = runner.open_queue(storage, output_directory)
        storage.write_pointer(output_directory)
        if queue.finished_count and queue.total:
            remaining = max(0, queue.total - queue.finished_count)
            print_message(f"{queue.finished_count:,} are done already, and {remaining:,} will run.")
        try:
            yield storage, queue
        except KeyboardInterrupt:
            print_message("Stopped. The same command resumes from here.")
            raise
