// What needs attention now.

/** @import {PageProps, RefusedHost, Sample, Status} from "../types" */
import { h } from "preact";
import { isOfRuns, may, read } from "../api.js";
import { BarChart } from "../chart.js";
import { decisionRow } from "../decisions.js";
import { clock, count, counted, dollars, moment, relative, short } from "../format.js";
import { OFTEN, SELDOM, useLoad } from "../load.js";
import {
  badge,
  card,
  copyButton,
  heading,
  loaded,
  note,
  sessionLink,
  table,
  tile,
  withCode,
} from "../parts.js";
import { bounds, lastDays, month, spendChart, totalCost } from "../report.js";
import { address } from "../route.js";
import { html } from "../view.js";
import { fullestFirst, poolTable } from "./pools.js";
import { sessionTable } from "./sessions.js";

const ROWS = 5;
const MAX_COUNTED = 100;
const BARS = 40;

/**
 * @param {string} href
 * @param {string} text
 */
const more = (href, text) => html`<a href=${href}>${text}</a>`;

/** @param {PageProps} props */
export function OverviewPage({ me, status }) {
  const [period, isRuns] = [lastDays(31), isOfRuns(me)];
  const days = useLoad(
    () => read("usage/report", { by: "day", ...bounds(period) }),
    [period.to],
    2 * OFTEN,
  );
  const pending = useLoad(() => read("approvals", { state: "pending", limit: MAX_COUNTED }), [])
    .data?.approvals;
  const pools = useLoad(() => read("pools"), [], 2 * OFTEN);
  const order = isRuns ? { order: "activity" } : { order: "share", state: "active" };
  const sessions = useLoad(() => read("sessions", { ...order, limit: ROWS }), [], 2 * OFTEN);
  // A token that cannot read the node's count of sessions counts them itself.
  const active = useLoad(
    async () =>
      may(me).seeNode
        ? undefined
        : (await read("sessions", { state: "active", limit: MAX_COUNTED })).sessions.length,
    [],
    SELDOM,
  ).data;

  const upTo = (/** @type {number | undefined} */ some) =>
    some === MAX_COUNTED ? `${some}+` : some;
  const since = (/** @type {string} */ day) =>
    days.data && dollars(totalCost(days.data.rows.filter((row) => `${row.keys[0]}` >= day)));
  const connections = status && `${counted(status.connections, "connection")} to this node`;
  const chart = card(
    "days",
    "Spend by day",
    more(address("spend"), "Break it down"),
    loaded(days, ({ rows }) => spendChart(period, rows)),
  );
  return html`
    ${heading("Overview", isRuns ? "Your runs on this machine." : me.pool && `The pool ${me.pool}.`)}
    <div class="tiles">
      ${tile("active", "Active sessions", status ? count(status.sessions) : upTo(active), connections, address("sessions", { state: "active" }))}
      ${tile("pending", "Waiting for approval", upTo(pending?.length), pending?.[0] && `the oldest asked ${relative(pending[0].opened_at)}`, address("approvals"))}
      ${tile("today", "Spent today", since(period.to), "since midnight UTC", address("spend", { period: "1" }))}
      ${tile("month", "Spent this month", since(month(0).from), "from the ledger", address("spend", { period: "month" }))}
    </div>
    ${may(me).seeNode ? html`<div class="halves">${chart}${h(Traffic, { status })}</div>` : chart}
    <div class="halves">
      ${card(
        "sessions",
        isRuns ? "Latest runs" : "Nearest their cap",
        more(address("sessions", order), "All sessions"),
        loaded(sessions, (it) =>
          sessionTable(
            it.sessions,
            isRuns ? "Start one with postern run." : "No session is active.",
            2,
          ),
        ),
      )}
      ${card(
        "pools",
        "Fullest pools",
        more(address("pools"), "All pools"),
        loaded(pools, (it) => poolTable(fullestFirst(it.pools).slice(0, ROWS), "No pools.", 2)),
      )}
    </div>
    ${h(isRuns ? LatestRefusals : RefusedHosts, {})}`;
}

/** @param {{status: Status | undefined}} props */
function Traffic({ status }) {
  const history = useLoad(() => read("history"), [status?.started_at]);
  const series = [
    { name: "Allowed", colour: "c1" },
    { name: "Refused", colour: "refused" },
  ];
  const totals = status && `${short(status.totals.requests)} since ${moment(status.started_at)}`;
  const chart = loaded(history, ({ samples }) =>
    h(BarChart, { title: "Requests a second", series, bars: rates(samples), format: count }),
  );
  return card("traffic", "Requests a second, on this node", html`<small>${totals}</small>`, chart);
}

/** @param {Sample[]} samples The totals at each time. */
function rates(samples) {
  const step = Math.ceil(samples.length / BARS);
  const kept = samples.filter((_, n) => n % step === 0 || n === samples.length - 1);
  const bars = kept.slice(1).map((to, n) => {
    const from = kept[n];
    const seconds = Math.max(5, (Date.parse(to.time) - Date.parse(from.time)) / 1000);
    const [all, refused] = [to.requests - from.requests, to.refused - from.refused];
    return { label: clock(to.time), values: [(all - refused) / seconds, refused / seconds] };
  });
  const before = Array.from({ length: Math.max(0, BARS / 2 - bars.length) }, () => ({
    label: "",
    values: [],
  }));
  return [...before, ...bars];
}

/** @param {RefusedHost} row */
function advice({ allow, fix, profile }) {
  if (!allow) return withCode(fix ?? "Add its service to the profile");
  // Only the entry is copied: a second `allow` in a profile would be a mistake.
  const entry = JSON.stringify(allow);
  return html`Add <code>${entry}</code>${copyButton(entry)} to <code>allow</code> in [profile.${profile}]`;
}

function RefusedHosts() {
  const requests = (/** @type {RefusedHost} */ it) =>
    address("requests", {
      search: it.host.replace(/:\d+$/, ""),
      profile: it.profile,
      decision: it.observed ? "observe" : "deny",
    });
  const body = loaded(
    useLoad(() => read("refused"), []),
    ({ hosts }) =>
      table(
        hosts,
        (it) => JSON.stringify([it.host, it.profile, it.allow ?? it.fix, it.observed]),
        "No refusal needs a fix.",
        [
          [
            "Host",
            "third",
            (it) => html`
          <a class="name" href=${requests(it)}>${it.host}</a> ${it.observed && badge("observed", "warn")}
          <small class="line">${it.sessions.map((id, n) => [n > 0 && ", ", sessionLink(id)])}</small>`,
          ],
          ["What would allow it", "name", advice],
          ["Times", "number wide", (it) => count(it.count)],
        ],
      ),
  );
  return card(
    "refused",
    "Most refused on this node",
    more(address("requests", { decision: "deny" }), "All refusals"),
    body,
  );
}

function LatestRefusals() {
  const body = loaded(
    useLoad(() => read("decisions", { decision: "deny", limit: 10 }), [], SELDOM),
    ({ decisions }) =>
      decisions.length > 0
        ? html`<ol class="entries">${decisions.map((it) => decisionRow(it, true))}</ol>`
        : note("Nothing was refused lately."),
  );
  return card(
    "refused",
    "Latest refusals",
    more(address("requests", { decision: "deny" }), "All refusals"),
    body,
  );
}
