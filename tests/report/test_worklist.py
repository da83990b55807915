"""The worklist in a real browser, against the table that `ppm predict` writes."""

import os
import re
import shutil
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_table, write_file
from playwright.sync_api import expect, sync_playwright
from serving import EVENT, Proxy, create_postgres_database, execute_sql, get_rows, post_events, run_service
from tickets import get_ticket_run

import ppm_lightning
from ppm_lightning.logs.demo import demo_log
from ppm_lightning.report.worklist import page as worklist_page
from ppm_lightning.report.worklist.snapshot import Snapshot, TrainedModel

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

POLL_MS = 11_000
COUNT_PENDING_REQUESTS = """
    window.pendingRequestCount = 0;
    const sendRequest = window.fetch;
    window.fetch = (...args) => (pendingRequestCount++, sendRequest(...args).finally(() => pendingRequestCount--));
"""
HOSTILE_ID = "</script><img src=x onerror=\"document.title='hacked'\"><!-- $data &amp; ../?#"
HOSTILE_LABELS = {
    "Pay claim": "<script>document.title='hacked'</script> > Pay",
    "Close claim": "__proto__",
    "Assess claim": "<svg onload=document.title='hacked'>\u2028${1} " + "wide" * 40,
}
HOSTILE_RESOURCE = "\"><style>*{display:none}</style><a href='javascript:1'>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := os.environ.get("PPM_TEST_BROWSER") or shutil.which("chromium")):
        pytest.skip("There is no chromium on the PATH, and PPM_TEST_BROWSER does not name one")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails on a script error, a Content Security Policy violation, or a request that leaves this machine."""
    page, errors = browser.new_page(timezone_id="Pacific/Auckland"), []
    page.set_default_timeout(120_000)
    page.add_init_script(COUNT_PENDING_REQUESTS)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "http://127.0.0.1")) or errors.append(request.url)
    )
    yield page
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A log with markup in every kind of text, and a run trained on it."""
    directory, events = tmp_path_factory.mktemp("hostile"), demo_log(cases=150)
    last_step = events.drop_duplicates("case_id", keep="last").set_index("case_id")["activity"]
    open_case = last_step.index[last_step == "Assess claim"][0]
    events = events.replace(HOSTILE_LABELS | {open_case: HOSTILE_ID, "clerk-1": HOSTILE_RESOURCE})
    events.to_csv(log := directory / "<b>claims.csv", index=False)
    data = {"batch_size": 64, "outcome": {"contains": HOSTILE_LABELS["Pay claim"]}}
    tasks = ["next_activity", "next_time", "remaining_time", "outcome"]
    trainer = {"max_epochs": 8, "default_root_dir": directory}
    model = ppm_lightning.fit(log, data=data, model={"tasks": tasks}, trainer=trainer, refit=False)
    return log, model.checkpoint.parents[1]


def get_listed_ids(page):
    return page.locator("#cases .case").all_text_contents()


def open_live_page(page, url):
    page.clock.install()
    page.goto(str(url))
    wait_for_text(page, "#connection", "Live")


def wait_for_text(page, selector, text):
    """Advance the page's clock by a poll interval at a time, until the element contains `text`."""
    for _ in range(200):
        if text in page.text_content(selector):
            return
        page.wait_for_timeout(300)
        if page.evaluate("window.pendingRequestCount") == 0 and text not in page.text_content(selector):
            page.clock.fast_forward(POLL_MS)
    expect(page.locator(selector)).to_contain_text(text, timeout=1)


def set_tab_hidden(page, is_hidden):
    page.evaluate(
        """(isHidden) => {
            Object.defineProperty(document, "hidden", { value: isHidden, configurable: true });
            document.dispatchEvent(new Event("visibilitychange"));
        }""",
        is_hidden,
    )


def assert_shows_hostile_case(page, log):
    page.get_by_label("Search").fill("ONERROR")
    assert get_listed_ids(page) == [HOSTILE_ID]
    page.locator("#cases .case").press("Enter")
    page.wait_for_selector(".steps")
    assert page.text_content("#case-id") == HOSTILE_ID
    history = read_table(log).query("case_id == @HOSTILE_ID")
    steps = page.locator(".steps .past").all_text_contents()
    for step, event in zip(steps, history.itertuples(), strict=True):
        assert step.startswith(event.activity + event.resource) and step.endswith(event.timestamp[11:16])
    assert not page.locator("body img, body style, body a, body [onload], h1 b").count()
    assert page.title() == "Worklist: <b>claims"


def test_the_file_shows_what_predict_writes_and_text_stays_text(ppm, page, hostile):
    log, run = hostile
    ppm("test", f"--ckpt_path={run}", "--output=scores")
    shutil.copy("scores/metrics.json", run)
    predict = ["predict", f"--ckpt_path={run}", "--deadline=9"]
    ppm(*predict, "--output=worklist.html")
    ppm(*predict, "--output=cases.csv", "--only_open", "--explain", "--suffix")
    ppm("forecast", f"--ckpt_path={run}", "--output=weeks.csv")
    cases = read_table("cases.csv").set_index("case_id")
    page.goto(Path("worklist.html").absolute().as_uri())

    assert get_listed_ids(page) == cases.index.tolist()
    groups = {"Overdue": cases["overdue"], "At risk": ~cases["overdue"] & (cases["late_probability"] >= 0.5)}
    groups["Close calls"] = ~cases["overdue"] & cases["late_probability"].between(0.25, 0.75)
    for name, is_member in (groups | {"All open": cases["status"] == "open"}).items():
        page.locator("#groups button", has_text=name).click()
        assert get_listed_ids(page) == cases.index[is_member].tolist() != []
    is_flagged = ["flagged" in text for text in page.locator("td.outcome_probability").all_text_contents()]
    assert is_flagged == (cases["outcome_probability"] > cases["outcome_threshold"]).tolist()
    page.get_by_role("button", name="Expected end").click()
    assert cases.loc[get_listed_ids(page), "days_left"].round(3).is_monotonic_increasing
    page.get_by_role("button", name="Expected end").click()
    assert cases.loc[get_listed_ids(page), "days_left"].round(3).is_monotonic_decreasing
    page.get_by_label("Last activity").select_option(HOSTILE_LABELS["Assess claim"])
    assert set(get_listed_ids(page)) == set(cases.index[cases["last_activity"] == HOSTILE_LABELS["Assess claim"]])

    weeks = read_table("weeks.csv").query("quantity == 'backlog'")
    labels = page.locator(".weeks .whisker + text").all_text_contents()
    assert list(map(float, labels)) == pytest.approx(weeks["expected"].tolist(), abs=0.51)
    scores, model_text = pd.read_json(run / "metrics.json", typ="series"), page.text_content("#model")
    assert f"Next activity right{scores['test/next_activity/accuracy']:.0%}" in model_text
    assert f"Intervals that held{scores['test/days_left/interval_coverage']:.0%}aim: 80%" in model_text
    error_days = float(re.search(r"Error in days leftabout ([\d.]+) day", model_text)[1])
    assert error_days == pytest.approx(scores["test/days_left/mae_days"], abs=0.051)
    threshold = cases["outcome_threshold"].iloc[0]
    assert ("No case is flagged" if threshold == 1 else f"probability of {100 * threshold:.3g}%") in model_text

    assert_shows_hostile_case(page, log)
    case = cases.loc[HOSTILE_ID]
    assert page.locator("#case h3").first.text_content() == "Why it may be late"
    for class_name, columns in (("days", "^reason_"), ("outcome", "^outcome_reason_")):
        items = page.locator(f".reasons.{class_name} li").all()
        reasons = [": ".join(item.locator("> *").all_text_contents()) for item in items]
        assert reasons == [reason for reason in case.filter(regex=columns).dropna() if reason] != []
    suffix = page.locator(".steps .predicted span").evaluate_all("steps => steps.map((step) => step.firstChild.data)")
    assert " > ".join(suffix) == case["suffix"] and HOSTILE_LABELS["Pay claim"] in suffix
    end = pd.Timestamp(case["expected_end"])
    expect(page.locator(".steps .predicted time").last).to_have_text(f"about {end:%a} {end.day} {end:%b}")

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator("html, dialog").evaluate_all("all => all.map((each) => each.scrollWidth)") == [360, 360]

    page.reload()  # The URL now names the case.
    expect(page.locator("#case-id")).to_have_text(HOSTILE_ID)
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "case=" not in url)
    page.evaluate("location.hash = 'case=<img src=x>'")
    expect(page.locator("#notice")).to_have_text("Case <img src=x> is not among the open cases.")


def test_a_long_list_is_paged_and_searched_in_full(ppm, page, trained, monkeypatch):
    monkeypatch.setattr(worklist_page, "MAX_EXPLAINED_CASES", 2)
    ppm("predict", f"--ckpt_path={trained}", "--data.end_activities=none", "--output=worklist.html")
    page.goto(Path("worklist.html").absolute().as_uri())
    expect(page.locator("#count")).to_have_text("50 of 250 cases")
    expect(page.locator("#model")).to_contain_text("aim: 80%")
    page.get_by_role("button", name="Show more").click()
    assert len(set(get_listed_ids(page))) == 150
    unlisted = min({f"claim-{number:04}" for number in range(1, 251)}.difference(get_listed_ids(page)))
    page.get_by_label("Search").fill(unlisted)
    page.get_by_role("button", name=unlisted).click()
    expect(page.locator("#case")).to_contain_text("Add --explain")
    expect(page.locator(".steps .past").first).to_contain_text("Register claim")


def test_a_model_of_the_next_activity_alone_has_a_worklist(ppm, page, claims):
    run = ppm.fit(".", f"--data.path={claims}", "--model.tasks=[next_activity]", "--refit=false", epochs=1)
    ppm("predict", f"--ckpt_path={run}", "--output=worklist.html")
    page.goto(Path("worklist.html").absolute().as_uri())
    assert page.locator("th").all_text_contents() == ["Case", "Last step", "Likely next"]
    expect(page.locator("#forecast")).to_contain_text("remaining_time")
    page.locator("#cases .case").first.click()
    expect(page.locator(".steps .predicted").first).to_be_visible()


def test_the_live_page_follows_the_events(page, hostile):
    log, run = hostile
    with run_service(run, f"--data.path={log}", "--deadline=9") as client:
        open_live_page(page, client.base_url)
        assert get_listed_ids(page) == [row["case_id"] for row in client.get("/cases?only_open=true").json()]
        assert_shows_hostile_case(page, log)
        page.keyboard.press("Escape")

        now = client.get("/cases?limit=1").json()[0]["as_of"]
        post_events(client, [{"case_id": "new onerror", "activity": "Register claim", "timestamp": now}])
        wait_for_text(page, "#count", "2 of 2 cases")
    wait_for_text(page, "#connection", "Not up to date")


def test_the_api_docs_need_no_network(page, hostile):
    with run_service(hostile[1]) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#empty")).to_contain_text("No events yet")
        page.goto(f"{client.base_url}/docs")
        expect(page.get_by_text("/cases/{case_id}/events")).to_be_visible()


def test_a_damaged_or_missing_run_is_a_warning_and_new_scores_appear(ppm, page, trained, claims):
    (link := Path("current")).symlink_to(trained)
    second_run = shutil.copytree(trained, "second_run")
    write_file(Path(second_run) / "open_case_scores.json", "[1")
    with run_service(link, f"--data.path={claims}") as client:
        open_live_page(page, client.base_url)
        write_file(trained / "checkpoints" / "refit.ckpt", "half a file")
        wait_for_text(page, "#warnings", "damaged")
        expect(page.locator("#connection")).to_have_text("1 warning")
        link.unlink()
        link.symlink_to("no_such_run")
        wait_for_text(page, "#warnings", "There is no checkpoint")
        link.unlink()
        link.symlink_to(second_run)
        wait_for_text(page, "#connection", "Live")
        assert page.text_content("#warnings") == "" and "has not been measured" in page.text_content("#model")

        ppm("test", f"--ckpt_path={link}")
        accuracy = pd.read_json(link / "metrics.json", typ="series")["test/next_activity/accuracy"]
        wait_for_text(page, "#model", f"Next activity right{accuracy:.0%}")


def test_a_suspended_service_or_a_hidden_tab_is_not_shown_as_live(page, trained, claims):
    page.set_viewport_size({"width": 400, "height": 500})
    with run_service(trained, f"--data.path={claims}") as client, closing(Proxy(client.base_url)) as proxy:
        open_live_page(page, proxy.url)
        proxy.is_forwarding.clear()
        for _ in range(6):
            page.clock.fast_forward(10_000)
        expect(page.locator("#connection")).to_have_text("Not up to date")
        for position in (0, 600, 10_000):
            page.evaluate(f"scrollTo(0, {position})")
            expect(page.locator("body > .stale-banner")).to_be_in_viewport(ratio=0.99)
        page.locator("#cases .case").first.click()
        expect(page.locator("dialog .stale-banner")).to_be_in_viewport(ratio=0.99)
        proxy.is_forwarding.set()
        wait_for_text(page, "#connection", "Live")
        expect(page.locator("dialog .stale-banner")).to_be_hidden()

        set_tab_hidden(page, True)
        proxy.set_down(True)
        page.clock.fast_forward(60_000)
        expect(page.locator("#connection")).to_have_text("Not up to date")
        proxy.set_down(False)
        set_tab_hidden(page, False)
        expect(page.locator("#connection")).to_have_text("Live")


def test_a_database_outage_is_shown_until_it_ends(page, trained, claims):
    with (
        create_postgres_database() as url,
        closing(Proxy(url)) as proxy,
        run_service(trained, f"--data.path={claims}", f"--storage={proxy.url}") as client,
    ):
        open_live_page(page, client.base_url)
        case_ids = get_listed_ids(page)
        proxy.set_down(True)
        wait_for_text(page, "body > .stale-banner", "Not up to date: The database reported")
        assert client.get("/health").status_code == client.post("/events", json=[EVENT]).status_code == 503
        assert get_listed_ids(page) == case_ids
        proxy.set_down(False)
        wait_for_text(page, "#connection", "Live")


def test_the_dialog_follows_its_case_until_it_ends(page, trained, claims):
    with run_service(trained, f"--data.path={claims}", "--deadline=9") as client:
        event = EVENT | {"timestamp": get_rows(client, "?limit=1")[0]["as_of"]}
        post_events(client, [event])
        open_live_page(page, f"{client.base_url}#case=new")
        expect(page.locator("#case .badges")).to_contain_text("% late")
        post_events(client, [event | {"activity": "Check documents"}])
        wait_for_text(page, "#case-details", "Check documentsportal")
        post_events(client, [event | {"activity": "Close claim"}])
        end = pd.Timestamp(event["timestamp"])
        wait_for_text(page, "#case-details", f"This case ended on {end:%a} {end.day} {end:%b}")
        assert "late" not in page.text_content("#case") and not page.locator("#case .interval").count()
        client.delete("/cases/new").raise_for_status()
        post_events(client, [event | {"case_id": "typo", "timestamp": "2081-05-05T10:00:00Z"}])
        wait_for_text(page, "#case-details", "This case has been deleted.")

        assert "case 'typo' is dated 2081-05-05" in page.text_content("#warnings")
        page.keyboard.press("Escape")
        row = page.locator("#cases tr", has_text="typo")
        expect(row).to_contain_text("dated in the future")
        row.click()
        expect(page.locator("#case-summary")).to_contain_text("dated in the future: 5 May 2081")
        assert not re.search(r"-\d+[\d,]* minute", page.text_content("#cases") + page.text_content("#case"))


def test_the_page_shows_the_figures_of_a_restarted_service(page, trained, claims):
    with run_service(trained, f"--data.path={claims}", "--deadline=900") as client:
        open_live_page(page, client.base_url)
        case_ids, port = get_listed_ids(page), f"--port={client.base_url.port}"
        assert page.text_content("#group-overdue b") == "0"
    with run_service(trained, "--deadline=0", port) as client:
        overdue_count = sum(row["overdue"] for row in get_rows(client, "?only_open=true"))
        wait_for_text(page, "#group-overdue", f"{overdue_count}Overdue")
        assert overdue_count > 0
    execute_sql("sqlite:///ppm_events.db", "DELETE FROM ppm_events WHERE case_id = :id", {"id": min(case_ids)})
    with run_service(trained, "--deadline=0", port):
        wait_for_text(page, "#count", f"of {len(case_ids) - 1} cases")


def test_dst_dates_rounding_unbounded_intervals_and_uncertain_statuses(page, trained, claims):
    predictor = ppm_lightning.load(trained).predictor.with_options(timezone="Europe/Berlin")
    model = TrainedModel(predictor, "run", pd.Timestamp.now("UTC"), {})
    as_of = pd.Timestamp("2024-03-29 23:30", tz="Europe/Berlin")
    options = {"as_of": as_of, "interval": 0.8, "deadline": 900}
    log = predictor.preprocessor.read(pd.DataFrame([EVENT | {"case_id": case, "timestamp": as_of} for case in "abc"]))
    snapshot = Snapshot(model, log, options)
    # The clocks go forward on 31 March, so three days after Friday 23:30 is Tuesday 00:30.
    days = dict.fromkeys(["days_left", "days_left_low", "days_left_high"], 3.0)
    probabilities = [0.1349, 0.13499, 0.28504]
    snapshot.table = snapshot.table.assign(
        **days, expected_end=as_of + pd.Timedelta(days=3), late_probability=probabilities
    )
    worklist_page.write_worklist(snapshot, path := Path("worklist.html").absolute(), "")
    page.goto(path.as_uri())
    assert page.locator("td.late_probability").all_text_contents() == ["13% late", "13% late", "29% late"]
    assert page.locator("td.days_left .line").all_text_contents() == ["Tue 2 Apr"] * 3
    page.locator("#cases .case").first.click()
    expect(page.locator("#case-summary")).to_contain_text("between Tue 2 Apr and Tue 2 Apr")
    expect(page.locator("#case-summary")).to_contain_text("Expected Tue 2 Apr")
    assert not page.locator(".unbounded, .uncertain").count()

    snapshot.table = snapshot.table.assign(
        days_left_high=float("nan"), status_uncertain=[True, False, False], open_probability=[0.52, 1, 1]
    )
    worklist_page.write_worklist(snapshot, path := Path("unbounded.html").absolute(), "")
    page.goto(path.as_uri())
    assert page.locator("#cases .uncertain").all_text_contents() == ["May have ended (open: 52%)"]
    assert page.locator("#cases .unbounded").count() == 3 and "later than this log" in page.text_content("#legend")
    page.locator("#cases .case").first.click()
    expect(page.locator("#case-summary > p", has_text="from Tue 2 Apr to later than this log can tell")).to_be_visible()
    expect(page.locator("#case .unbounded path")).to_be_visible()
    expect(page.locator("#case .uncertain")).to_be_visible()


@pytest.fixture
def worklist_url(ppm, hostile):
    """A worklist file with every column."""
    ppm("predict", f"--ckpt_path={hostile[1]}", "--deadline=9", "--output=worklist.html")
    return Path("worklist.html").absolute().as_uri()


def test_back_and_reload_restore_the_search_the_tile_and_the_order(page, worklist_url):
    page.goto(worklist_url)
    all_ids = get_listed_ids(page)
    page.get_by_label("Search").fill("claim-01")
    page.locator("#group-soon").click()
    for _ in range(2):
        page.locator("#column-case_id button").click()
    expected = get_listed_ids(page)
    assert 1 < len(expected) < len(all_ids) and expected == sorted(expected, reverse=True)

    page.locator("#cases .case").first.click()
    expect(page.locator("#case")).to_be_visible()
    for navigate in (page.go_back, page.reload):
        navigate()
        expect(page.locator("#case")).to_be_hidden()
        assert get_listed_ids(page) == expected and page.get_by_label("Search").input_value() == "claim-01"
        assert page.get_attribute("#group-soon", "aria-pressed") == "true" and page.input_value("#order") == "case_id"

    page.locator("#cases .case").first.click()
    page.keyboard.press("Escape")  # It removes the case's history entry, so Back then leaves the page.
    page.wait_for_url(lambda url: "case=" not in url)
    page.go_back()
    assert page.url == "about:blank"


def test_every_width_shows_the_last_step_the_due_date_and_the_time_zone(page, worklist_url):
    page.goto(worklist_url)
    for width in (360, 840, 850, 1000, 1025, 1100, 1201, 1280, 1440, 1480):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("td.last_event_time").first.bounding_box()["width"] >= 160, width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert re.search(r"\w{3} \d+ \w{3}", page.locator("td.deadline").first.inner_text())
        expect(page.locator("td.deadline").first).to_be_visible()
        expect(page.get_by_text(re.compile(r"As of .* UTC"))).to_be_in_viewport()


SLA_OPTIONS = ["--keep_columns=[Priority,Team]", "--alarm_cost=1", "--miss_cost=4", "--anomalies"]


def test_an_sla_worklist_omits_resolved_cases_and_filters_by_kept_columns(ppm, page, get_shared_directory):
    log, run = get_ticket_run(ppm, get_shared_directory)
    events = pd.read_csv(log).replace("network", HOSTILE_RESOURCE)
    events.loc[events.index[-1], "Activity"] = HOSTILE_LABELS["Pay claim"]  # An unknown activity is an anomaly.
    events.to_csv("tickets.csv", index=False)
    for output in ("cases.csv", "worklist.html"):
        ppm("predict", f"--ckpt_path={run}", "--data.path=tickets.csv", *SLA_OPTIONS, f"--output={output}")
    cases = read_table("cases.csv").query("status == 'open'").set_index("case_id")
    is_resolved = cases.index.isin(events.query("Activity == 'Resolve'")["Ticket"])
    cases = cases[~is_resolved]
    page.goto(Path("worklist.html").absolute().as_uri())

    assert f"Not listed: {is_resolved.sum()} open cases" in page.text_content("#legend")
    groups = {"alarm": cases["alarm"], "anomaly": cases["is_anomaly"], "paused": cases["sla_status"] == "paused"}
    for name, is_member in (groups | {"overdue": cases["overdue"], "all": cases["status"] == "open"}).items():
        page.click(f"#group-{name}")
        assert get_listed_ids(page) == cases.index[is_member].tolist()[:50] != []
        assert page.text_content(f"#group-{name} b") == str(is_member.sum())
    for width in (360, 840, 1025, 1201, 1480):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator("td.last_event_time").first.bounding_box()["width"] >= 160, width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        expect(page.locator("td.kept_0").first).to_be_visible()

    page.get_by_label("Team").select_option(HOSTILE_RESOURCE)
    page.get_by_label("Priority").select_option("normal")
    page.reload()
    selected = cases[(cases["Team"] == HOSTILE_RESOURCE) & (cases["Priority"] == "normal")]
    assert get_listed_ids(page) == selected.index.tolist() != []
    assert set(page.locator("td.kept_0").all_text_contents()) == {f"normal · {HOSTILE_RESOURCE}"}
    assert page.text_content("#group-alarm b") == str(selected["alarm"].sum())

    case = cases.loc[events["Ticket"].iloc[-1]]
    page.evaluate(f"location.hash = 'case={case.name}'")
    expect(page.locator("#case-summary")).to_contain_text(case["anomaly_reason"])
    due = pd.Timestamp(case["deadline"])
    expect(page.locator("#case-summary")).to_contain_text(f"ue {due:%a} {due.day} {due:%b} at {due:%H:%M}")
    assert not page.locator("body img, body style, body a").count()


def test_a_resolved_case_leaves_the_live_list(ppm, page, get_shared_directory):
    event = {"case_id": "new", "activity": "Open", "timestamp": "2024-03-04 09:00", "Priority": "high"}
    with run_service(get_ticket_run(ppm, get_shared_directory)[1], *SLA_OPTIONS) as client:
        post_events(client, [event, event | {"case_id": "no priority", "Priority": None}])
        open_live_page(page, f"{client.base_url}#case=new")
        expect(page.locator("#case-summary")).to_contain_text(
            "Due Tue 5 Mar at 09:00. The SLA's clock has 9 hours left."
        )
        post_events(client, [event | {"activity": "Resolve", "timestamp": "2024-03-04 10:00"}])
        wait_for_text(page, "#case-details", "It has met its SLA.")
        assert get_listed_ids(page) == ["no priority"] and page.text_content("td.late_probability") == "No SLA limit"


def test_alarms_on_the_outcome_come_first_and_replace_its_flags(ppm, page, hostile):
    for output in ("cases.csv", "worklist.html"):
        ppm("predict", f"--ckpt_path={hostile[1]}", "--alarm_cost=1", "--miss_cost=2", f"--output={output}")
    cases = read_table("cases.csv")
    alarmed = cases.query("status == 'open' and not outcome_decided and outcome_probability > 0.5")
    assert cases["case_id"][cases["alarm"]].tolist() == alarmed["case_id"].tolist() != []
    page.goto(Path("worklist.html").absolute().as_uri())
    assert set(get_listed_ids(page)[: len(alarmed)]) == set(alarmed["case_id"])
    assert page.locator("#cases .alarm").count() == len(alarmed) and "flagged" not in page.text_content("body > main")
