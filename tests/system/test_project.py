"""The manual's examples and links, and the import order of the packages."""

import ast
import graphlib
import json
import re
import runpy
import shlex
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, write_file
from manual import limit_to_one_epoch, load_tool, read_blocks, read_example, read_page, run_transcripts

import ppm_lightning
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.logs.demo_tickets import simulate_tickets
from ppm_lightning.models import MultiTaskModule

LAYERS = (
    "logs sla tasks data estimators models mto inference training evaluation study outcome report serve cli"
).split()
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_commands(ppm, page):
    """Run the page's `sh` blocks, except studies, DDP and the process map, which have their own tests."""
    lines = "".join(read_blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [
        shlex.split(line, comments=True)[1:]
        for line in lines
        if line.startswith("ppm ") and not re.search(r"configs/|demo_outcome|ddp|--map", line)
    ]
    assert commands
    for command in commands:
        assert limit_to_one_epoch(ppm)(*command)


def test_the_reference_is_current():
    assert read_page("reference.md") == load_tool("make_reference")["build_reference"](), (
        "Run docs/tools/make_reference.py."
    )


@pytest.mark.slow
def test_the_example_of_predictions_and_the_pages_that_build_on_it(ppm):
    for page in ("predictions.md", "backtest.md", "monitoring.md"):
        run_transcripts(ppm, read_page(page))
    run_commands(ppm, "predictions.md")
    last_activities = demo_log().groupby("case_id")["activity"].last()
    open_cases = set(last_activities.index[last_activities != "Close claim"])
    assert set(pd.read_csv("predictions.csv").query("status == 'open'")["case_id"]) == open_cases
    due = pd.read_csv("due_predictions.csv").dropna(subset="deadline").set_index("case_id")["deadline"]
    assert due.str[:10].to_dict() == pd.read_csv("due.csv").set_index("case_id")["Due date"].to_dict()
    assert pd.read_csv("backtest/backtest.csv")["moment"].nunique() == 3


@pytest.mark.slow
def test_the_researchers_walk_through(ppm, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    page = read_page("researcher.md").replace("max_epochs: 10", "max_epochs: 1").replace("seeds: [1, 2]", "seeds: [1]")
    output = run_transcripts(ppm, page)
    assert "Log & counting & Single-task & EW & focus.Focus" in output
    trials = pd.read_csv("results/trials.csv")
    assert trials["state"].tolist() == ["COMPLETE"] * (6 + 3)


def test_the_first_example_of_a_log(ppm):
    assert run_transcripts(ppm, read_page("logs.md")) == read_page("logs.md")


@pytest.mark.slow
def test_the_first_example_of_an_outcome(ppm):
    assert "Outcome is the chance of 'true'." in run_transcripts(ppm, read_page("outcome.md"))


@pytest.mark.slow
@pytest.mark.parametrize(("page", "module"), [("mto.md", "my_method"), ("extending.md", "my_backbone")])
def test_a_custom_class_from_the_docs_is_selected_by_its_path(ppm, tmp_path, monkeypatch, page, module):
    (source,) = (block for block in read_blocks(page, "python") if block.startswith(f"# {module}.py"))
    (command,) = (block for block in read_blocks(page, "sh") if module in block)
    write_file(f"{module}.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    run = ppm.fit(".", *shlex.split(command.partition("ppm fit")[2]))
    assert f"class_path: {module}." in (run / "config.yaml").read_text()


@pytest.mark.slow
def test_the_next_resource_example(ppm, tmp_path, monkeypatch):
    (source,) = (block for block in read_blocks("extending.md", "python") if block.startswith("# my_task.py"))
    (command,) = (block for block in read_blocks("extending.md", "sh") if "my_task" in block)
    write_file("my_task.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    options = shlex.split(command.partition("ppm fit")[2])
    run = ppm.fit(".", *options, epochs=8)
    assert "name it again" in ppm.run_and_expect_error("test", "--ckpt_path", run)
    assert "next resource" in ppm("test", "--ckpt_path", run, *options[-2:])
    ppm("report", run)

    rows, log = pd.read_csv(run / "test_predictions.csv"), demo_log()
    following = log.assign(prefix_length=log.groupby("case_id").cumcount()).merge(rows)
    accuracy = json.loads((run / "metrics.json").read_text())["test/next_resource/accuracy"]
    assert (following["resource"] == following["next_resource"]).mean() == pytest.approx(accuracy) and accuracy > 0.6
    predicted = ppm_lightning.load(run, tasks=["my_task.NextResource"]).predict(log.head(1))
    assert predicted["next_resource"][0].startswith("clerk")


def test_the_example_of_another_head_and_loss(ppm, claims):
    run = ppm.fit(
        ".", f"--data.path={claims}", "--config", write_file("run.yaml", read_blocks("extending.md", "yaml")[0])
    )
    task = MultiTaskModule.load_from_checkpoint(run / "checkpoints" / "best.ckpt").tasks[1]
    assert (task.head.width, task.criterion.delta) == (32, 0.5)


@pytest.mark.slow
def test_the_python_interface_example():
    (source,) = read_blocks("predictions.md", "python")
    names = runpy.run_path(write_file("example.py", source))
    assert names["urgent"]["late_probability"].is_monotonic_decreasing and len(names["urgent"]) > 5


@pytest.mark.slow
def test_the_plain_trainer_example():
    source = "\n".join(read_blocks("training.md", "python"))
    names = runpy.run_path(write_file("example.py", source))
    assert names["scores"]["test/next_activity/accuracy"] > 0.7


@pytest.mark.slow
def test_the_study_file_example(ppm, claims):
    write_file("my_log.csv", claims.read_bytes())
    assert "trials" in ppm("study", write_file("study.yaml", read_blocks("studies.md", "yaml")[0]), "--dry-run")


def test_the_outcome_file_example(ppm, claims):
    write_file("my_log.csv", claims.read_bytes())
    assert "trials" in ppm("outcome", write_file("outcome.yaml", read_blocks("outcome.md", "yaml")[0]), "--dry-run")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["training.md", "logs.md", "mto.md", "../README.md"])
def test_the_commands_on_a_page(ppm, claims, page):
    for name in ("orders.csv", "running.csv"):
        write_file(name, claims.read_bytes())
    pd.read_csv(claims).to_excel("orders.xlsx", index=False)
    run_commands(ppm, page)


@pytest.mark.slow
def test_the_commands_of_the_sla_and_worklist_pages(ppm):
    write_file("sla.yaml", read_example("sla.md", "sla.yaml"))
    write_file("running.csv", simulate_tickets(500).to_csv(index=False))
    write_file("tickets.csv", Path("running.csv").read_bytes())
    run_commands(ppm, "sla.md")
    assert "sla_status" in pd.read_csv("lightning_logs/version_0/predictions.csv")
    run_commands(ppm, "worklist.md")
    assert Path("worklist.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_package_imports_only_those_above_it(layer):
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "ppm_lightning" / layer).rglob("*.py")]
    modules = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported = {module.split(".")[1] for module in modules if module.startswith("ppm_lightning.")}
    assert layer in imported and imported.isdisjoint(LAYERS[LAYERS.index(layer) + 1 :])


def test_no_modules_import_each_other_in_a_cycle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "ppm_lightning").rglob("*.py")
    }
    graph = {}
    for name, path in paths.items():
        imports = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        targets = {node.module for node in imports} | {
            f"{node.module}.{x.name}" for node in imports for x in node.names
        }
        graph[name] = targets & paths.keys()
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError.
