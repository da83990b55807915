// Table decoding, DOM construction, formatting and the URL state. A log's text is only inserted as text nodes.
"use strict";

const MINUTES_PER_DAY = 24 * 60, REQUEST_TIMEOUT_MS = 120_000;
const getById = (id) => document.getElementById(id);
const { title, embedded } = JSON.parse(getById("data").textContent);

/** Returns a table's columns as arrays, with null for missing values. */
function decodeTable(table = {}) {
  const decodeColumn = (column) => column.codes?.map((code) => column.labels[code] ?? null) ?? column;
  return Object.fromEntries(Object.entries(table).map(([name, column]) => [name, decodeColumn(column)]));
}

function getRow(table, row) {
  return Object.fromEntries(Object.entries(table).map(([name, values]) => [name, values[row]]));
}

function findRows(table, name, value) {
  const rows = [];
  table[name]?.forEach((cell, row) => cell === value && rows.push(getRow(table, row)));
  return rows;
}

/** Flattens `children` and drops the falsy ones, so that `condition && child` can be passed. */
const flattenChildren = (children) => children.flat().filter(Boolean);

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...flattenChildren(children));
  return node;
}

/** `selector` is a tag with optional classes, such as "span.badge". A function attribute is an event listener. */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return populateNode(document.createElement(tag), { class: classes.join(" "), ...attributes }, children);
}

function createSvgElement(tag, attributes, ...children) {
  return populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function setChildren(id, ...children) {
  getById(id).replaceChildren(...flattenChildren(children));
}

/** Replaces a select element's [value, label] options, and keeps the selected value if it is among them. */
function setOptions(id, options) {
  const select = getById(id), selected = select.value;
  setChildren(id, options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => value === selected)) select.value = selected;
}

function createTimeFormatter(options) {
  const format = new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", ...options });
  return (minutes) => (minutes == null ? "" : format.format(minutes * 60_000).replaceAll(",", ""));
}

const formatDayAndMonth = createTimeFormatter({ day: "numeric", month: "short" });
const formatWithWeekday = createTimeFormatter({ weekday: "short", day: "numeric", month: "short" });
const formatWithYear = createTimeFormatter({ day: "numeric", month: "short", year: "numeric" });
const formatTimeOfDay = createTimeFormatter({ hour: "2-digit", minute: "2-digit" });

/** A date within 150 days of `now` has its weekday, and any other its year. */
const formatDate = (time, now) => (Math.abs(time - now) < 150 * MINUTES_PER_DAY ? formatWithWeekday : formatWithYear)(time);
const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: Math.abs(value) < 10 ? 1 : 0 });
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${formatNumber(count) === "1" ? "" : "s"}`;
/** The epsilon rounds 0.285 up, although 100 * 0.285 is 28.4999… in floating point. */
const formatPercent = (fraction) => `${Math.round(100 * fraction + 1e-9)}%`;
/** Never shows a prediction as 0% or 100%. */
const formatProbability = (value) => (value > 0.99 ? ">99%" : value < 0.01 ? "<1%" : formatPercent(value));

function formatDuration(minutes) {
  if (minutes < 60) return formatCount(Math.round(minutes), "minute");
  if (minutes < MINUTES_PER_DAY - 30) return formatCount(Math.round(minutes / 60), "hour");
  return formatCount(Math.round(minutes / MINUTES_PER_DAY), "day");
}

function formatRelativeTime(time, now) {
  if (Math.abs(time - now) < 1) return "just now";
  return time > now ? `in ${formatDuration(time - now)}` : `${formatDuration(now - time)} ago`;
}

/** The URL's fragment holds the filters, the order and the open case, so that reload and Back restore them. */
const readState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Returns the current fragment with `changes`. An empty value removes its key. */
function buildFragment(changes) {
  return `#${new URLSearchParams(Object.entries({ ...readState(), ...changes }).filter(([, value]) => value))}`;
}

/** Returns the response's JSON and ETag, or null if its ETag is still `etag`. */
async function fetchJson(path, etag = "") {
  // fetch() rejects a URL with credentials, which the page's own URL may have.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { headers: { "If-None-Match": etag }, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (response.status === 304) return null;
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? response.statusText);
  return { content: await response.json(), etag: response.headers.get("ETag") ?? "" };
}
