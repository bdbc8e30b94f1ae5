// Finding sessions.

/** @import {Column} from "../parts.js" */
/** @import {PageProps, Session} from "../types" */
import { read } from "../api.js";
import { fixedFilters, searchField, select } from "../filters.js";
import { cost, count, joined, relative } from "../format.js";
import { OFTEN, useLoad } from "../load.js";
import {
  badge,
  card,
  heading,
  loaded,
  meter,
  pageNumber,
  pager,
  sessionLink,
  table,
} from "../parts.js";
import { html } from "../view.js";

const PAGE = 50;
const STATES = { "": "Any state", active: "Active", expired: "Expired", ended: "Ended" };
const ORDERS = {
  activity: "Last active",
  share: "Nearest their cap",
  spend: "Most spent",
  refused: "Most refused",
  id: "By id",
};

/** @param {Session} session */
export const stateBadge = ({ state }) => badge(state, state === "active" ? "good" : "plain");

/** @param {Session} session */
export const sessionMeter = ({ usage, budget_usd }) =>
  meter(usage.cost_usd, budget_usd, cost(usage.cost_usd, usage.tokens));

/** @param {Session} session */
function named({ id, state, profile, pool, labels, source }) {
  const pairs = Object.entries(labels).map((pair) => pair.join("="));
  return html`
    ${sessionLink(id)} ${state !== "active" && badge(state)}
    <small class="line">${joined(profile, pool && `pool ${pool}`, ...source, ...pairs)}</small>`;
}

/** @type {Column<Session>[]} */
const COLUMNS = [
  ["Session", "", named],
  ["Spend", "budget", sessionMeter],
  ["Requests", "number wide", ({ usage }) => count(usage.requests)],
  [
    "Refused",
    "number wide",
    ({ usage: { refused } }) =>
      html`<span class=${refused ? "bad" : "faint"}>${count(refused)}</span>`,
  ],
  ["Last active", "number wide faint", (it) => relative(it.last_active)],
];

/**
 * @param {Session[]} sessions
 * @param {string} empty
 */
export const sessionTable = (sessions, empty, columns = COLUMNS.length) =>
  table(sessions, (it) => it.id, empty, COLUMNS.slice(0, columns));

/** @param {PageProps} props */
export function SessionsPage({ params }) {
  const { search, state, pool, profile, label, order = "activity" } = params;
  const page = pageNumber(params);
  const query = {
    search,
    state,
    pool,
    profile,
    label,
    order,
    offset: (page - 1) * PAGE,
    limit: PAGE + 1,
  };
  const found = useLoad(() => read("sessions", query), Object.values(query), 2 * OFTEN);
  const isFiltered = search || state || pool || profile || label || page > 1;
  const empty = isFiltered ? "No session matches." : "No sessions yet.";
  const body = html`
    <div class="toolbar">
      ${searchField("search", "Id, address, pool, profile or label", search)}
      ${fixedFilters(params, "pool", "profile", "label")}
      ${select("state", "State", state ?? "", STATES)}
      ${select("order", "Order", order, ORDERS)}
    </div>
    ${loaded(found, ({ sessions }) => [
      sessionTable(sessions.slice(0, PAGE), empty),
      pager(page, PAGE, sessions.length),
    ])}`;
  return [
    heading("Sessions", "Each sandbox has one, with its own permissions and budget."),
    card("sessions", null, null, body),
  ];
}
