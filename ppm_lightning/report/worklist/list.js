// The list of open cases. All rows are filtered and sorted, and only the first `visibleRowCount` are rendered.

const PAGE_SIZE = 50, MAX_FILTER_OPTIONS = 500, CLOSE_CALL_MARGIN = 0.25, MAX_ID_CHARACTERS = 22;
const compareText = new Intl.Collator("en", { numeric: true }).compare;
let overview, cases, searchTexts, sortCache, visibleRowCount = PAGE_SIZE;

// The time to an SLA's milestone takes the place of the time to the case's end.
const hasClock = () => "sla_hours_needed" in cases;

// A group or a table column is omitted if the overview lacks its `field`, or if `isHidden()`. A text may be a function.
const GROUPS = [
  {
    key: "all", name: () => (cases.sla_status ? "On the clock" : "All open"), field: "case_id", includes: () => true,
    note: "most urgent first",
  },
  {
    key: "alarm", name: "Alarms", field: "alarm", includes: (row) => cases.alarm[row],
    note: () => `risk above ${formatNumber(100 * overview.alarm_threshold)}%`,
  },
  {
    key: "at-risk", name: "At risk", note: "likely late, not yet due", field: "deadline",
    includes: (row) => !cases.overdue[row] && cases.late_probability[row] >= AT_RISK_PROBABILITY,
  },
  {
    key: "close-call", name: "Close calls", note: "could go either way", field: "deadline",
    includes: (row) => !cases.overdue[row] && Math.abs(cases.late_probability[row] - AT_RISK_PROBABILITY) <= CLOSE_CALL_MARGIN,
  },
  { key: "overdue", name: "Overdue", note: "past their deadline", field: "deadline", includes: (row) => cases.overdue[row] },
  {
    key: "paused", name: "Paused", note: "their clock is not running", field: "sla_status",
    includes: (row) => cases.sla_status[row] === "paused",
  },
  { key: "anomaly", name: "Anomalies", note: "unusual events or waits", field: "is_anomaly", includes: (row) => cases.is_anomaly[row] },
  { key: "stalled", name: "Stalled", note: "idle for longer than usual", field: "stalled", includes: (row) => cases.stalled[row] },
  {
    key: "soon", name: "Ending soon", note: "expected within a week", field: "days_left", isHidden: hasClock,
    includes: (row) => cases.days_left[row] != null && cases.days_left[row] <= 7,
  },
];

/** Clamps `text` to two lines, with the full text as a tooltip. */
const createClampedText = (text) => createElement("span.clamped", { title: text }, text);
const formatAge = (start, now) => (start > now ? "dated in the future" : `open ${formatDuration(now - start)}`);
const COLUMNS = [
  {
    field: "case_id", getName: () => "Case",
    createCell: (item, now) => [
      createElement("button.case", createClampedText(item.case_id)),
      createElement("small.line", item.case_start != null && formatAge(item.case_start, now)),
    ],
  },
  {
    field: "kept_0", getName: () => Object.values(overview.kept_columns).join(" · "),
    createCell: (item) => createClampedText(listKeptValues(item, overview).map(([, value]) => value).join(" · ")),
  },
  {
    field: "last_event_time", getName: () => "Last step",
    createCell: (item, now) => item.last_activity && [
      createClampedText(item.last_activity),
      createElement("small.line", createStalledBadge(item), formatRelativeTime(item.last_event_time, now), item.last_resource && ` · ${item.last_resource}`),
      item.is_anomaly && createElement("small.line", { title: item.anomaly_reason }, createAnomalyBadge(item), item.anomaly_reason),
      item.status_uncertain && createElement("small", createUncertainBadge(item)),
    ],
  },
  {
    field: "next_activity", getName: () => "Likely next",
    createCell: (item) => item.next_activity && [
      createClampedText(item.next_activity),
      createElement("small.line", formatProbability(item.next_activity_probability)),
    ],
  },
  {
    field: "days_left", getName: () => "Expected end", isHidden: hasClock,
    createCell: (item, now) => item.days_left != null && [
      createElement("span.line", formatDate(item.expected_end, now)),
      createIntervalChart(item, now, false),
    ],
  },
  {
    field: "sla_hours_needed", getName: () => "Time needed",
    createCell: (item, now) => item.sla_hours_needed != null && [
      createElement("span.line", `${formatNumber(item.sla_hours_needed)} h`, item.sla_hours_left > 0 && createElement("small", ` · ${formatNumber(item.sla_hours_left)} h left`)),
      createClockChart(item, overview),
    ],
  },
  {
    field: "deadline", getName: () => "Due",
    createCell: (item, now) => item.deadline != null && [
      createElement("span.line", formatDate(item.deadline, now)),
      createElement("small.line", !item.sla_status || item.overdue ? formatRelativeTime(item.deadline, now)
        : item.sla_status === "paused" ? "if it resumes now" : `at ${formatTimeOfDay(item.deadline)}`),
    ],
  },
  { field: "late_probability", getName: () => "Risk", isDescendingFirst: true, createCell: (item) => [createLateBadge(item), createAlarmBadge(item)] },
  {
    field: "outcome_probability", getName: () => overview.risk ?? "Outcome", isDescendingFirst: true,
    createCell: (item) => [createClampedText(formatOutcome(item, overview.risk)), !cases.deadline && createAlarmBadge(item)],
  },
];
const filterAvailable = (definitions) => definitions.filter(({ field, isHidden }) => field in cases && !isHidden?.());

/** Returns the filters by a column's value. `id` is both the select element's id and the key in the URL state. */
const listFilters = () => filterAvailable([
  ...Object.entries(overview.kept_columns).map(([field, name]) => ({ id: `column:${name}`, field, label: name, emptyLabel: `Any ${name}` })),
  { id: "activity", field: "last_activity", label: "Last activity", emptyLabel: "Any last step" },
  { id: "resource", field: "last_resource", label: "Last handled by", emptyLabel: "Anyone" },
]);

/** Returns the URL state, with defaults in place of a group or an order that this overview lacks. */
function readListState() {
  const state = readState(), { group, order, reversed, search = "" } = state;
  const filters = listFilters().map((filter) => ({ ...filter, value: state[filter.id] ?? "" }));
  const column = filterAvailable(COLUMNS).find(({ field }) => field === order);
  const isDescending = Boolean(reversed) !== Boolean(column?.isDescendingFirst);
  return { group: filterAvailable(GROUPS).find(({ key }) => key === group) ?? GROUPS[0], column, isDescending, search, filters };
}

function updateListState(changes) {
  history.replaceState(null, "", buildFragment(changes));
  visibleRowCount = PAGE_SIZE;
  if (cases) renderRows();
}

function renderOverview(content) {
  [overview, cases, searchTexts, sortCache] = [content, decodeTable(content.cases), null, new Map()];
  const now = overview.as_of, columns = filterAvailable(COLUMNS);
  setChildren("as-of", now != null && `As of ${formatWithYear(now)}, ${formatTimeOfDay(now)} ${overview.timezone}`);
  setOptions("order", [["", "Most urgent first"], ...columns.map(({ field, getName }) => [field, `By ${getName().toLowerCase()}`])]);
  setChildren("groups", filterAvailable(GROUPS).map(createGroupButton));
  setChildren("columns", columns.map(createColumnHeader));
  const maxIdLength = cases.case_id.reduce((maxLength, id) => Math.max(maxLength, id.length), 11);
  getById("column-case_id").style.width = `min(${Math.min(maxIdLength, MAX_ID_CHARACTERS) * 0.6 + 1.6}rem, 17vw)`;
  const stoppedNote = ` Not listed: ${formatCount(overview.stopped_count, "open case")} past the SLA's milestone.`;
  setChildren("legend", formatLegend(), overview.stopped_count > 0 && stoppedNote);
  renderList();
}

function formatLegend() {
  const coverage = formatPercent(overview.interval);
  if (hasClock()) return `Hours count on the SLA's clock. A bar spans ${coverage} of likely needs, a dot is the expected one, and a red line the time left.`;
  if (!cases.days_left) return null;
  const hasUnboundedEnd = cases.days_left_low?.some((low, row) => low != null && cases.days_left_high[row] == null);
  return [
    `A bar spans ${coverage} of likely ends. A dot is the expected one${cases.deadline ? ", and a red line the deadline" : ""}.`,
    hasUnboundedEnd && ` An arrow: it may end ${UNBOUNDED_END_TEXT}.`,
  ];
}

function renderList() {
  const { search, filters } = readListState();
  getById("search").value = search;
  // Replacing the select elements would close the one that is in use.
  if (String([...getById("filters").children].map(({ id }) => id)) !== String(filters.map(({ id }) => id))) {
    setChildren("filters", filters.map(({ id, label }) => createElement("select", { id, "aria-label": label, autocomplete: "off" })));
  }
  filters.forEach(renderFilter);
  renderRows();
}

/** Offers the `selected` value and the column's most frequent values. The search finds the others. */
function renderFilter({ id, field, emptyLabel, value: selected }) {
  const counts = new Map(selected ? [[selected, 0]] : []);
  for (const value of cases[field]) if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
  const options = [...counts].sort((a, b) => b[1] - a[1]).filter(([value], rank) => rank < MAX_FILTER_OPTIONS || value === selected);
  setOptions(id, [["", emptyLabel], ...options.map(([value, count]) => [value, `${value} (${formatNumber(count)})`])]);
  Object.assign(getById(id), { value: selected, hidden: !counts.size });
}

/** `renderRows` fills in the count. */
function createGroupButton({ key, name, note }) {
  const getText = (text) => (typeof text === "function" ? text() : text);
  const attributes = { click: () => updateListState({ group: key === "all" ? "" : key }), id: `group-${key}` };
  const children = [createElement("b"), createElement("span", getText(name)), createElement("small", getText(note))];
  return createElement(`button.card.${key}`, attributes, children);
}

function createColumnHeader({ field, getName }) {
  const sortByColumn = () => {
    const { order, reversed } = readState();
    updateListState({ order: field, reversed: order === field && !reversed });
  };
  const button = createElement("button", { click: sortByColumn }, createClampedText(getName()));
  return createElement(`th.${field}`, { scope: "col", id: `column-${field}` }, button);
}

/** Returns all row indices, with missing values last. Ties keep the order of urgency. */
function sortRows({ column, isDescending }) {
  const key = `${column?.field} ${isDescending}`, values = cases[column?.field];
  if (!sortCache.has(key)) {
    const rows = [...cases.case_id.keys()], sign = isDescending ? -1 : 1;
    const compareValues = (a, b) => (a === b ? 0 : a == null ? 1 : b == null ? -1 : sign * (typeof a === "string" ? compareText(a, b) : a - b));
    sortCache.set(key, values ? rows.sort((a, b) => compareValues(values[a], values[b])) : rows);
  }
  return sortCache.get(key);
}

function searchRows(rows, search) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return rows;
  const columns = ["case_id", "next_activity", ...listFilters().map(({ field }) => field)].map((field) => cases[field]).filter(Boolean);
  searchTexts ??= cases.case_id.map((_, row) => columns.map((values) => values[row]).join("\n").toLowerCase());
  return rows.filter((row) => words.every((word) => searchTexts[row].includes(word)));
}

function renderRows() {
  const state = readListState(), columns = filterAvailable(COLUMNS);
  // The tiles count the rows that pass the filters, so that a team sees its own numbers.
  const filteredRows = sortRows(state).filter((row) => state.filters.every(({ field, value }) => !value || cases[field][row] === value));
  const rows = searchRows(filteredRows.filter(state.group.includes), state.search), visibleRows = rows.slice(0, visibleRowCount);
  const focusedId = document.activeElement.closest("#cases tr")?.querySelector("button").textContent;
  setChildren("cases", visibleRows.map((row) => {
    const item = getRow(cases, row);
    const cells = columns.map(({ field, createCell }) => createElement(`td.${field}`, createCell(item, overview.as_of)));
    return createElement("tr", { click: () => openCase(item.case_id) }, cells);
  }));
  [...getById("cases").querySelectorAll("button")].find((button) => button.textContent === focusedId)?.focus({ preventScroll: true });
  for (const group of filterAvailable(GROUPS)) {
    const button = getById(`group-${group.key}`);
    button.ariaPressed = group === state.group;
    button.firstChild.textContent = formatNumber(filteredRows.filter(group.includes).length);
  }
  for (const column of columns) {
    getById(`column-${column.field}`).ariaSort = column !== state.column ? "none" : state.isDescending ? "descending" : "ascending";
  }
  getById("order").value = state.column?.field ?? "";
  getById("more").hidden = visibleRows.length === rows.length;
  setChildren("count", rows.length > 0 && `${formatNumber(visibleRows.length)} of ${formatCount(rows.length, "case")}`);
  const emptyMessage = overview.as_of == null ? "No events yet. Send them to POST /events." : overview.stopped_count ? "No case is on the clock." : "No case is open.";
  setChildren("empty", !rows.length && (cases.case_id.length ? "No case matches." : emptyMessage));
}
