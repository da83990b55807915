// The SVG charts, the forecast card and the model card.

const UNBOUNDED_END_TEXT = "later than this log can tell", UNBOUNDED_AXIS_FACTOR = 1.4;

/** Returns the interval of a case's end as text. A model without intervals has no lower bound either. */
function formatEndInterval(item, now) {
  if (item.days_left_low == null) return null;
  const lowDate = formatDate(item.end_low, now);
  return item.days_left_high == null ? `from ${lowDate} to ${UNBOUNDED_END_TEXT}` : `between ${lowDate} and ${formatDate(item.end_high, now)}`;
}

/** On an axis from `now`: the interval of a case's end as a bar, its median as a dot, and its deadline as a line. */
function createIntervalChart(item, now, hasLabels) {
  if (item.days_left == null) return null;
  const low = item.days_left_low, isUnbounded = low != null && item.days_left_high == null;
  const due = item.deadline == null ? null : Math.max(0, (item.deadline - now) / MINUTES_PER_DAY);
  const maxDays = Math.max(item.days_left, item.days_left_high ?? 0, due ?? 0, 0.01) * (isUnbounded ? UNBOUNDED_AXIS_FACTOR : 1);
  const high = isUnbounded ? maxDays : item.days_left_high, axisY = hasLabels ? 34 : 9;
  const toX = (days) => `${2 + (96 * days) / maxDays}%`;
  const createBar = (from, to, className) =>
    to > from && createSvgElement("line", { x1: toX(from), x2: toX(to), y1: axisY, y2: axisY, class: className });
  const createLabel = (days, y, text, className) => {
    const anchor = days < 0.2 * maxDays ? "start" : days > 0.8 * maxDays ? "end" : "middle";
    return hasLabels && createSvgElement("text", { x: toX(days), y, "text-anchor": anchor, class: className }, text);
  };
  const description = `Ends ${formatEndInterval(item, now) ?? `about ${formatDate(item.expected_end, now)}`}`;
  // A path cannot have percentage coordinates, so a nested svg element positions it.
  const createArrowhead = () => {
    const path = createSvgElement("path", { d: hasLabels ? "M-1 -12 L12 0 L-1 12 Z" : "M-1 -8 L7 0 L-1 8 Z" });
    return createSvgElement("svg", { x: toX(maxDays), y: axisY, class: `unbounded ${due == null ? "" : "past-due"}` }, path);
  };
  return createSvgElement(
    "svg",
    { class: "interval", height: hasLabels ? 66 : 18, role: "img", "aria-label": description },
    createSvgElement("title", {}, description),
    createBar(0, maxDays, "track"),
    low != null && createBar(low, Math.min(high, due ?? high), "in-time"),
    low != null && due != null && createBar(Math.max(low, due), high, "too-late"),
    isUnbounded && createArrowhead(),
    due != null && createSvgElement("line", { x1: toX(due), x2: toX(due), y1: axisY - 9, y2: axisY + 9, class: "due" }),
    createSvgElement("circle", { cx: toX(item.days_left), cy: axisY, r: hasLabels ? 6 : 4 }),
    due != null && createLabel(due, 16, `${item.overdue ? "Was due" : "Due"} ${formatDate(item.deadline, now)}`, "strong"),
    createLabel(item.days_left, 60, `Expected ${formatDate(item.expected_end, now)}`, ""),
  );
}

/** A bar for each week's expected count, with a whisker for its interval. */
function createWeeksChart(weeks) {
  const [top, bottom] = [20, 140], maxCount = Math.max(1, ...weeks.map((week) => Math.max(week.high, week.expected)));
  const toX = (index) => `${(100 * index) / weeks.length}%`;
  const toY = (count) => bottom - ((bottom - top) * count) / maxCount;
  const formatRange = (week) => `${formatNumber(week.low)}–${formatNumber(week.high)}`;
  const bars = weeks.flatMap((week, index) => {
    const height = bottom - toY(week.expected), whiskerX = toX(index + 0.88);
    const createLabel = (y, text, className) =>
      createSvgElement("text", { x: toX(index + 0.5), y, "text-anchor": "middle", class: className }, text);
    return [
      createSvgElement("rect", { x: toX(index + 0.2), width: toX(0.6), y: bottom - height, height, rx: 3 }),
      createSvgElement("line", { x1: whiskerX, x2: whiskerX, y1: toY(week.low), y2: toY(week.high), class: "whisker" }),
      createLabel(toY(week.expected) - 5, formatNumber(week.expected), "strong"),
      createLabel(bottom + 17, formatDayAndMonth(week.week_start), "strong"),
      createLabel(bottom + 33, formatRange(week), ""),
    ];
  });
  const description = weeks
    .map((week) => `From ${formatDayAndMonth(week.week_start)}: ${formatNumber(week.expected)} (${formatRange(week)})`)
    .join(". ");
  const axis = createSvgElement("line", { x1: 0, x2: "100%", y1: bottom, y2: bottom, class: "track" });
  return createSvgElement("svg", { class: "weeks", height: 178, role: "img", "aria-label": description }, axis, bars);
}

/** For each quantity of forecast.csv, in display order: its title, and whether it counts only the cases open now. */
const FORECAST_QUANTITIES = new Map([
  ["backlog", ["Backlog", false]],
  ["arrivals", ["New cases", false]],
  ["total_closed", ["Cases that close", false]],
  ["total_events", ["Events", false]],
  ["resource_events", ["Resource", false]],
  ["closed", ["Open cases that close", true]],
  ["events", ["Events of open cases", true]],
]);

function renderForecast({ weeks, error }, interval) {
  const table = decodeTable(weeks), rows = table.quantity?.map((_, row) => getRow(table, row)) ?? [];
  const select = getById("quantity");
  select.hidden = !rows.length;
  if (!rows.length) return setChildren("forecast", createElement("p.muted", error ?? "No case is open."));
  const series = new Map();
  for (const [quantity, [title]] of FORECAST_QUANTITIES) {
    const selected = rows.filter((row) => row.quantity === quantity && (row.group || !quantity.endsWith("events")));
    for (const [group, weeks] of Map.groupBy(selected, (row) => row.group)) series.set(group ? `${title}: ${group}` : title, weeks);
  }
  setOptions("quantity", [...series.keys()].map((name) => [name, name]));
  select.onchange = () => {
    const weeks = series.get(select.value), [, omitsNewCases] = FORECAST_QUANTITIES.get(weeks[0].quantity);
    const caption = `By week, with ${formatPercent(interval)} intervals. New cases are ${omitsNewCases ? "not counted" : "included"}.`;
    setChildren("forecast", createWeeksChart(weeks), createElement("p.muted", caption));
  };
  select.onchange();
}

function describeScores(scores, predictsDaysLeft) {
  const censoredFraction = scores["days_left/censored_fraction"], hasOpenCaseScores = "days_left/mae_days" in scores;
  const isTested = "prefixes" in scores;
  return [
    hasOpenCaseScores && `Days left: estimated on ${formatCount(scores["days_left/cases"], "case")} open in the test period.`,
    censoredFraction > 0 && `For ${formatProbability(censoredFraction)} of these predictions the end is not yet known, and was estimated.`,
    isTested && `Accuracy: measured at ${formatCount(scores.prefixes, "step")} of cases that were held out of training.`,
    !(predictsDaysLeft ? hasOpenCaseScores : isTested) &&
      `${predictsDaysLeft ? "The error on open cases" : "Its accuracy"} has not been measured. Run ppm test${embedded ? " before making this page" : ""}.`,
  ].filter(Boolean).join(" ");
}

function renderModel({ name, trained, scores, predicts_days_left: predictsDaysLeft, threshold_note: thresholdNote }) {
  const ageMinutes = Math.max(0, (Date.now() - Date.parse(trained)) / 60_000);
  const createEntry = (label, value, note) =>
    createElement("div", createElement("dt", label), createElement("dd", value, note && createElement("small", note)));
  const createBaselineNote = (metric) => {
    const score = scores[metric], baseline = scores[`baseline/${metric}`];
    if (baseline == null) return null;
    const isBaselineBetter = formatPercent(score) !== formatPercent(baseline) && baseline > score;
    const text = `simple rule${isBaselineBetter ? " wins" : ""}: ${formatPercent(baseline)}`;
    return createElement(isBaselineBetter ? "span.warning" : "span", text);
  };
  const formatMinError = () =>
    scores["days_left/censored_fraction"] > 0 && `at least ${formatCount(scores["days_left/min_mae_days"], "day")}`;
  const metrics = [
    ["Error in days left", "days_left/mae_days", (days) => `about ${formatCount(days, "day")}`, formatMinError],
    ["Intervals that held", "days_left/interval_coverage", formatPercent, () => `aim: ${formatPercent(scores.interval)}`],
    ["Next activity right", "next_activity/accuracy", formatPercent, createBaselineNote],
    ["Outcome right", "outcome/accuracy", formatPercent, createBaselineNote],
  ].filter(([, metric]) => metric in scores);
  setChildren(
    "model",
    createElement(
      "dl",
      createEntry("Model trained", ageMinutes < 1 ? "just now" : `${formatDuration(ageMinutes)} ago`, name),
      metrics.map(([label, metric, formatScore, createNote]) => createEntry(label, formatScore(scores[metric]), createNote(metric))),
    ),
    createElement("p.muted", describeScores(scores, predictsDaysLeft)),
    createElement("p.muted", thresholdNote),
  );
}
