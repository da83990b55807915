// The case dialog: a case's expected end and deadline, its reasons, its events and its predicted suffix.

const AT_RISK_PROBABILITY = 0.5;
const dialog = getById("case");
let embeddedDetails, detailsRequestCount = 0;

function createLateBadge(item) {
  if (item.overdue) return createElement("span.badge.overdue", "Overdue");
  if (item.sla_status && item.deadline == null) return createElement("span.badge.uncertain", "No SLA limit");
  if (item.late_probability == null) return null;
  const className = item.alarm || item.late_probability >= AT_RISK_PROBABILITY ? "at-risk" : "on-track";
  return createElement(`span.badge.${className}`, `${formatProbability(item.late_probability)} late`);
}

const createStalledBadge = (item) => item.stalled && createElement("span.badge.stalled", "Stalled");
const createAlarmBadge = (item) => item.alarm && createElement("span.badge.alarm", "Alarm");
const createAnomalyBadge = (item) => item.is_anomaly && createElement("span.badge.anomaly", "Anomaly");
const createPausedBadge = (item) => item.sla_status === "paused" && createElement("span.badge.uncertain", "Paused");
const createUncertainBadge = (item) =>
  item.status_uncertain && createElement("span.badge.uncertain", `May have ended (open: ${formatPercent(item.open_probability)})`);

/** Returns the [name, value] pairs of the case's non-empty kept columns. */
const listKeptValues = (item, overview) =>
  Object.entries(overview.kept_columns).map(([field, name]) => [name, item[field]]).filter(([, value]) => value);

/** Draws the hours that a case needs against those that it has left, as `createIntervalChart` draws days from now. */
function createClockChart(item, overview) {
  const chart = createIntervalChart({
    days_left: item.sla_hours_needed / 24,
    days_left_low: item.sla_hours_needed_low == null ? null : item.sla_hours_needed_low / 24,
    days_left_high: item.sla_hours_needed_high == null ? null : item.sla_hours_needed_high / 24,
    deadline: item.sla_hours_left == null ? null : 60 * item.sla_hours_left,
  }, 0, false);
  chart.ariaLabel = chart.querySelector("title").textContent = describeClock(item, overview);
  return chart;
}

function describeClock(item, { as_of: now, interval }) {
  const { sla_hours_needed: needed, sla_hours_needed_low: low, sla_hours_needed_high: high } = item;
  const due = `${formatDate(item.deadline, now)} at ${formatTimeOfDay(item.deadline)}`;
  const dueNote = item.overdue ? `Was due ${due}.` : item.sla_status === "paused" ? `If it resumes now, it is due ${due}.` : `Due ${due}.`;
  return [
    item.deadline != null && dueNote,
    item.sla_hours_left > 0 && `The SLA's clock has ${formatCount(item.sla_hours_left, "hour")} left.`,
    needed != null && `Expected to need ${formatCount(needed, "hour")}.`,
    low != null && high != null && `${formatPercent(interval)} of such cases need ${formatNumber(low)} to ${formatNumber(high)} hours.`,
  ].filter(Boolean).join(" ");
}

function formatOutcome(item, risk) {
  if (item.outcome_probability == null) return "";
  const probability = formatProbability(item.outcome_probability);
  return risk ? `${probability}${item.flagged ? " (flagged)" : ""}` : `${item.outcome} (${probability})`;
}

async function loadDetails(caseId) {
  const decodeDetails = (content) => ["events", "suffixes", "predictions"].map((name) => decodeTable(content[name]));
  const tables = embedded
    ? (embeddedDetails ??= decodeDetails(embedded.details))
    : decodeDetails((await fetchJson(`worklist/details?${new URLSearchParams({ case_id: caseId })}`)).content);
  const [events, suffix, [prediction]] = tables.map((table) => findRows(table, "case_id", caseId));
  return { events, suffix, prediction };
}

/** Opens or updates the dialog. `item` is the case's row in the overview, or null if the case is no longer open. */
async function renderCase(caseId, item, overview) {
  const requestNumber = ++detailsRequestCount;
  if (!dialog.open || getById("case-id").textContent !== caseId || !item) {
    setChildren("case-details", createElement("p.muted", "Loading…"));
  }
  setChildren("case-id", caseId);
  setChildren("case-summary", item && createSummary(item, overview));
  if (!dialog.open) dialog.showModal();
  const children = await loadDetails(caseId).then(
    (details) => createDetails(item, details, overview.as_of),
    (error) => createElement("p.muted", `Cannot load this case: ${error.message}`),
  );
  if (requestNumber === detailsRequestCount) setChildren("case-details", children);
}

function createSummary(item, overview) {
  const outcome = formatOutcome(item, overview.risk);
  const badges = [createLateBadge, createAlarmBadge, createPausedBadge, createStalledBadge, createUncertainBadge];
  const hasClockChart = item.sla_hours_needed != null;
  return [
    createElement("p.badges", badges.map((createBadge) => createBadge(item))),
    createElement("p.muted", listKeptValues(item, overview).map(([name, value]) => `${name}: ${value}`).join(" · ")),
    item.is_anomaly && createElement("p", createAnomalyBadge(item), ` ${item.anomaly_reason}`),
    item.sla_status && createElement("p", describeClock(item, overview)),
    hasClockChart && createClockChart(item, overview),
    createElement("p", describeCase(item, overview)),
    !hasClockChart && createIntervalChart(item, overview.as_of, true),
    outcome && createElement("p", `${overview.risk ?? "Likely outcome"}: `, createElement("b", outcome)),
  ];
}

function describeCase(item, { as_of: now, interval }) {
  if (item.case_start == null) return "Nothing has been completed in this case yet.";
  const endInterval = formatEndInterval(item, now);
  return [
    item.case_start <= now && `Open for ${formatDuration(now - item.case_start)}.`,
    item.last_event_time > now && `Its last event is dated in the future: ${formatWithYear(item.last_event_time)}.`,
    item.days_left != null && `Expected to end in ${formatDuration(item.days_left * MINUTES_PER_DAY)}.`,
    endInterval && `${formatPercent(interval)} of such cases end ${endInterval}.`,
    item.status_uncertain && "These dates assume that it is still open.",
  ].filter(Boolean).join(" ");
}

function createDetails(item, { events, suffix, prediction }, now) {
  if (!item && !events.length) return createElement("p", "This case has been deleted.");
  if (!events.length) return null;
  const pastSteps = createPastSteps(events, now);
  if (!item) {
    const endNote = `This case ${prediction?.status_uncertain ? "probably " : ""}ended on ${formatDate(events.at(-1).timestamp, now)}.`;
    const slaNote = ["met", "missed"].includes(prediction?.sla_status) && `It has ${prediction.sla_status} its SLA.`;
    const note = [prediction?.status === "open" && slaNote ? "This case has reached the milestone." : endNote, slaNote];
    return [createElement("p", note.filter(Boolean).join(" ")), createElement("h3", "History"), createElement("ol.steps", pastSteps)];
  }
  const idleNote = `waiting for ${formatDuration(Math.max(0, now - item.last_event_time))}`;
  const currentStep = createStep("now", "Now", idleNote, formatDate(now, now));
  return [
    ...(embedded && !prediction ? [createElement("p.muted", embedded.unexplained_note)] : createReasons(prediction ?? {}, item)),
    createElement("h3", suffix.length ? "History and likely rest" : "History"),
    createElement("ol.steps", pastSteps, currentStep, createPredictedSteps(item, suffix, prediction, now)),
  ];
}

/** `reason_1` to `reason_3` explain `days_left`, or the outcome if the model does not predict the remaining time. */
function createReasons(prediction, item) {
  const daysGroup = [item.deadline == null ? "Reasons for how long it takes" : "Why it may be late", "days"];
  const outcomeGroup = ["Reasons for the outcome", "outcome"];
  const groups = { reason_: (item.days_left ?? item.sla_hours_needed) == null ? outcomeGroup : daysGroup, outcome_reason_: outcomeGroup };
  const lists = Object.entries(groups).flatMap(([prefix, [heading, className]]) => {
    const texts = [1, 2, 3].map((rank) => prediction[prefix + rank]).filter(Boolean);
    return texts.length ? [createElement("h3", heading), createElement(`ul.reasons.${className}`, texts.map(createReason))] : [];
  });
  const caveat = "These are associations that the model has learnt from past cases. They need not be causes.";
  return lists.length ? [...lists, createElement("p.muted", caveat)] : [];
}

function createReason(text) {
  const [, cause, effect] = text.match(/^(.*): ([+−-][\d.,].*|[\d.,]+ \w+ lost)$/s) ?? [text, text, ""];
  const selector = /^[−-]/.test(effect) ? "b.decrease" : "b.increase";
  return createElement("li", createElement("span", cause), effect && createElement(selector, effect));
}

function createStep(className, activity, note, time) {
  const label = createElement("span", activity, note && createElement("small", note));
  return createElement(`li.${className}`, label, createElement("time", time));
}

function createPastSteps(events, now) {
  return events.map(({ activity, resource, timestamp }, index) => {
    const wait = index && timestamp - events[index - 1].timestamp;
    const note = [resource, wait >= 60 && `after ${formatDuration(wait)}`].filter(Boolean).join(" · ");
    return createStep("past", activity, note, `${formatDate(timestamp, now)} ${formatTimeOfDay(timestamp)}`);
  });
}

function createPredictedSteps(item, suffix, prediction, now) {
  const candidates = ["next_activity", "next_activity_2", "next_activity_3"]
    .filter((name) => prediction?.[`${name}_probability`] >= 0.05)
    .map((name) => `${prediction[name]} ${formatProbability(prediction[`${name}_probability`])}`);
  return suffix.map(({ activity, timestamp }, index) => {
    // Steps after an SLA's milestone cannot be late.
    const className = item.sla_hours_needed == null && timestamp > (item.deadline ?? Infinity) ? "predicted.after-due" : "predicted";
    const note = index === 0 && candidates.length > 1 && candidates.join(" · ");
    return createStep(className, activity, note, timestamp != null && `about ${formatDate(timestamp, now)}`);
  });
}
