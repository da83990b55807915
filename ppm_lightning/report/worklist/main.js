// Navigation, polling and start-up.

const POLL_INTERVAL_MS = 10_000, MAX_AGE_MS = 30_000;
// `checkedAt` is the start of the last poll that confirmed the list, and `error` the failure of a later one.
const connection = { checkedAt: Date.now(), error: null, warningCount: 0 };

/** Adds a history entry, so that Back returns to the list. */
function openCase(caseId) {
  history.pushState({ isOpenedFromList: true }, "", buildFragment({ case: caseId }));
  syncDialog();
}

/** Shows the case that the URL names. If that case ends while it is shown, the dialog stays open and says so. */
function syncDialog() {
  const caseId = readState().case, row = cases.case_id.indexOf(caseId);
  const isShown = row >= 0 || (dialog.open && getById("case-id").textContent === caseId);
  const listedCases = cases.sla_status ? "the cases whose SLA clock is running or paused" : "the open cases";
  setChildren("notice", caseId && !isShown && `Case ${caseId} is not among ${listedCases}.`);
  if (isShown) renderCase(caseId, row >= 0 ? getRow(cases, row) : null, overview);
  else dialog.close();
}

function closeCase() {
  dialog.close();
  if (history.state?.isOpenedFromList) history.back();
  else history.replaceState(null, "", buildFragment({ case: "" }));
}

function renderStatus({ model, warnings }) {
  renderModel(model);
  setChildren("warnings", warnings.map((text) => createElement("p.card", text)));
  connection.warningCount = warnings.length;
}

function renderConnection() {
  const { checkedAt, error, warningCount } = connection, ageMs = Date.now() - checkedAt;
  const reason = error ?? (ageMs > MAX_AGE_MS && `last updated ${formatDuration(Math.max(1, ageMs / 60_000))} ago.`);
  const [className, label] = reason ? ["overdue", "Not up to date"]
    : !cases ? ["at-risk", "Loading…"]
    : warningCount ? ["at-risk", formatCount(warningCount, "warning")]
    : ["on-track", "Live"];
  // Screen readers announce every write to these elements, so write only changes.
  const setText = (node, text) => node.textContent === text || (node.textContent = text);
  getById("connection").className = `badge ${className}`;
  setText(getById("connection"), label);
  for (const banner of document.querySelectorAll(".stale-banner")) setText(banner, reason ? `${label}: ${reason}` : "");
}

/** Calls `refresh` now, after each `POLL_INTERVAL_MS` while the tab is visible, and when the tab becomes visible. */
function startPolling(refresh) {
  let timer, isRunning = false;
  const poll = async () => {
    if (isRunning) return;
    clearTimeout(timer);
    isRunning = true;
    await refresh();
    isRunning = false;
    timer = setTimeout(pollIfVisible, POLL_INTERVAL_MS);
  };
  const pollIfVisible = () => document.hidden || poll();
  document.addEventListener("visibilitychange", pollIfVisible);
  poll();
}

/** The service recomputes the forecast less often than the list, so it shows its own time. */
function renderLiveForecast(content) {
  renderForecast(content, overview.interval);
  const time = content.weeks?.week_start[0];
  setChildren("forecast-time", time != null && `As of ${formatWithYear(time)}, ${formatTimeOfDay(time)}.`);
}

function startLiveUpdates() {
  let overviewEtag, forecastEtag;
  const refreshForecast = async () => {
    try {
      const response = await fetchJson("worklist/forecast", forecastEtag);
      if (response) renderLiveForecast(response.content);
      forecastEtag = response?.etag ?? forecastEtag;
    } catch (error) {
      forecastEtag = undefined;
      renderLiveForecast({ error: `Cannot load the forecast: ${error.message}` });
    }
  };
  startPolling(async () => {
    const startedAt = Date.now(), isFirstLoad = !cases;
    try {
      renderStatus((await fetchJson("worklist/status")).content);
      const response = await fetchJson("worklist/overview", overviewEtag);
      if (response) {
        renderOverview(response.content);
        overviewEtag = response.etag;
      }
      // After a failure, the dialog may show an error in place of the details.
      if (response || connection.error) syncDialog();
      if (isFirstLoad) startPolling(refreshForecast); // A slow forecast must not delay the list.
      Object.assign(connection, { checkedAt: startedAt, error: null });
    } catch (error) {
      connection.error = error.message;
    }
    renderConnection();
  });
  setInterval(renderConnection, 1000);
  document.addEventListener("visibilitychange", renderConnection);
}

setChildren("title", title);
document.title = title ? `Worklist: ${title}` : "Worklist";
for (const id of ["search", "filters"]) {
  getById(id).addEventListener("input", ({ target }) => updateListState({ [target.id]: target.value }));
}
getById("order").addEventListener("input", ({ target }) => updateListState({ order: target.value, reversed: "" }));
getById("more").addEventListener("click", () => {
  visibleRowCount += 2 * PAGE_SIZE;
  renderRows();
});
getById("close").addEventListener("click", closeCase);
dialog.addEventListener("cancel", closeCase);
dialog.addEventListener("click", ({ target }) => target === dialog && closeCase());
addEventListener("hashchange", () => {
  if (!cases) return;
  renderList();
  syncDialog();
});
if (embedded) {
  renderStatus(embedded.status);
  renderOverview(embedded.overview);
  renderForecast(embedded.forecast, overview.interval);
  syncDialog();
} else {
  startLiveUpdates();
}
