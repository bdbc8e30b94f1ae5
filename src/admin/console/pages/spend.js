// What model calls cost over a period.

/** @import {Period} from "../report.js" */
/** @import {PageProps, Query, ReportRow} from "../types" */
import { useLayoutEffect } from "preact/hooks";
import { isOfRuns, read } from "../api.js";
import { ask, choiceField } from "../dialog.js";
import { csv, download } from "../download.js";
import { fixedFilters, searchField, select } from "../filters.js";
import {
  cost,
  count,
  DAY_MS,
  dayName,
  dollars,
  isoDay,
  percent,
  short,
  tokenSum,
} from "../format.js";
import { icon } from "../icons.js";
import { SELDOM, useLoad } from "../load.js";
import { card, heading, loaded, note, sentence, sessionLink, table, tile } from "../parts.js";
import { bounds, COLOURS, lastDays, month, spendChart, totalCost } from "../report.js";
import { here, setParams } from "../route.js";
import { entered, html } from "../view.js";

const ROWS = 100;
const MAX_DAYS = 3660;
const PERIODS = {
  1: "Today",
  7: "Last 7 days",
  30: "Last 30 days",
  90: "Last 90 days",
  month: "This month",
  "last-month": "Last month",
  custom: "Other days",
};
const GROUPINGS = {
  model: "By model",
  label: "By label",
  pool: "By pool",
  profile: "By profile",
  service: "By service",
  session: "By session",
};

/**
 * @param {Record<string, string>} params
 * @returns {Period}
 */
function periodOf({ period = "30", from, to }) {
  if (period.endsWith("month")) return month(period === "month" ? 0 : 1);
  const usual = lastDays(period in PERIODS ? Number(period) || 30 : 30);
  const day = (/** @type {string | undefined} */ text, /** @type {string} */ otherwise) =>
    period === "custom" && /^2\d{3}-\d\d-\d\d$/.test(text ?? "") && Date.parse(text ?? "")
      ? isoDay(Date.parse(text ?? ""))
      : otherwise;
  return { from: day(from, usual.from), to: day(to, usual.to) };
}

/**
 * @param {Period} period
 * @param {string} by
 * @param {Query} filter
 */
async function loadReport(period, by, filter) {
  const days = (Date.parse(period.to) - Date.parse(period.from)) / DAY_MS + 1;
  if (days < 1) throw new Error("The first day is after the last.");
  if (days > MAX_DAYS) throw new Error("Choose a period of up to ten years.");
  const report = async (/** @type {Query} */ query) =>
    (await read("usage/report", { ...filter, ...bounds(period), ...query })).rows;
  const groups = by ? await report({ by, top: ROWS + 1 }) : [];
  // With very many groups, the largest few would be too thin to see.
  const isStacked = groups.length > 0 && groups.length <= ROWS;
  const daily = await report({ by: isStacked ? ["day", by] : "day" });
  return { period, days, by, groups, daily, isStacked };
}

/** @param {PageProps} props */
export function SpendPage({ me, params }) {
  const { pool, profile, session, by: grouping = isOfRuns(me) ? "label" : "model" } = params;
  const [period, filter] = [periodOf(params), { pool, profile, session }];
  const recent = useLoad(
    async () =>
      grouping === "label" ? (await read("sessions", { order: "activity" })).sessions : [],
    [grouping],
    10 * SELDOM,
  );
  const keys = [...new Set(recent.data?.flatMap((it) => Object.keys(it.labels)))];
  const key = params.key || (isOfRuns(me) ? "project" : keys[0]);
  // The first label can change, and a shared address must give the same report.
  useLayoutEffect(() => {
    if (grouping === "label" && key && !params.key) setParams({ key });
  }, [grouping, keys.length > 0]);
  const by = grouping === "label" ? (key ? `label:${key}` : "") : grouping;
  const report = useLoad(
    () => loadReport(period, by, filter),
    [period.from, period.to, by, pool, profile, session],
    SELDOM,
  );

  const dayField = (/** @type {"from" | "to"} */ end) => html`
    <input id=${end} type="date" aria-label=${sentence(end)} defaultValue=${period[end]}
      onChange=${(/** @type {Event} */ event) => setParams({ ...period, [end]: entered(event) })} />`;
  const save = html`<button id="export" disabled=${!by} onClick=${() => askExport(period, by, filter)}>${icon("download")}Export CSV</button>`;
  return html`
    ${heading("Spend", `From the ledger, for ${dayName(period.from)} to ${dayName(period.to)} (UTC).`, save)}
    <div class="toolbar bare">
      ${select("period", "Period", params.period ?? "30", PERIODS)}
      ${params.period === "custom" && [dayField("from"), dayField("to")]}
      ${select("by", "Grouping", grouping, GROUPINGS)}
      ${grouping === "label" && searchField("key", key ? `Label: ${key}` : "A label's key", params.key, keys)}
      ${fixedFilters(params, "pool", "profile", "session")}
    </div>
    ${loaded(report, drawReport)}`;
}

/** @param {Awaited<ReturnType<typeof loadReport>>} report */
function drawReport({ period, days, by, groups, daily, isStacked }) {
  const total = totalCost(daily);
  const sum = (/** @type {(row: ReportRow) => number} */ of) =>
    daily.reduce((all, row) => all + of(row), 0);
  const title = by.replace("label:", "");
  const name = (/** @type {ReportRow} */ { keys: [key] }) => key ?? `No ${title}`;
  const stacks = isStacked
    ? groups.slice(0, COLOURS.length).map((it) => ({ key: it.keys[0], name: name(it) }))
    : [];
  const named = (/** @type {ReportRow} */ row) => {
    const [key, colour] = [row.keys[0], COLOURS[groups.indexOf(row)] ?? "rest"];
    const narrowed =
      key &&
      ["pool", "profile"].includes(by) &&
      html`<a href=${here({ [by]: key, by: "model" })}>${key}</a>`;
    return html`${isStacked && html`<i class="key ${colour}" />`}${by === "session" ? sessionLink(key) : narrowed || name(row)}`;
  };
  const share = (/** @type {ReportRow} */ row) => Number(row.cost_usd) / (total || 1);
  const estimated = sum((it) => it.estimated);
  const rows = table(
    groups.slice(0, ROWS),
    (it) => JSON.stringify(it.keys),
    by ? "No model calls in this period." : "Name a label.",
    [
      [sentence(title), "name", named],
      [
        "Share",
        "budget wide",
        (it) =>
          html`<div class="share"><progress value=${share(it)} aria-label="Share" /><small>${percent(share(it))}</small></div>`,
      ],
      ["Calls", "number", (it) => count(it.calls)],
      ["Tokens", "number wide", (it) => short(tokenSum(it.tokens))],
      ["Cost", "number", (it) => html`<b>${cost(it.cost_usd, it.tokens)}</b>`],
    ],
  );
  return html`
    <div class="tiles">
      ${tile("total", "Spent", dollars(total))}
      ${tile("mean", "A day", dollars(total / days), "on average")}
      ${tile("calls", "Model calls", count(sum((it) => it.calls)), estimated > 0 && `${count(estimated)} with an estimated cost`)}
      ${tile("tokens", "Tokens", short(sum((it) => tokenSum(it.tokens))), `${short(sum((it) => it.tokens.output))} of them output`)}
    </div>
    ${card("days", "Over time", null, spendChart(period, daily, stacks))}
    ${card("groups", null, null, [rows, groups.length > ROWS && note(`These are the ${ROWS} that cost most. The export has them all.`)])}`;
}

/**
 * @param {Period} period
 * @param {string} grouping
 * @param {Query} filter
 */
function askExport(period, grouping, filter) {
  const title = grouping.replace("label:", "");
  ask({
    title: "Export as CSV",
    action: "Download",
    body: choiceField("rows", "One row for", { "": `Each ${title}`, day: `Each day and ${title}` }),
    async submit({ rows: first }) {
      const by = [first, grouping].filter(Boolean);
      const { rows } = await read("usage/report", { ...filter, ...bounds(period), by });
      const cells = rows.map(({ keys, calls, estimated, tokens, cost_usd }) => [
        ...keys,
        ...[
          calls,
          estimated,
          tokens.input,
          tokens.cache_read,
          tokens.cache_write,
          tokens.output,
          cost_usd,
        ],
      ]);
      const columns = [
        ...by,
        "calls",
        "estimated",
        "input",
        "cache_read",
        "cache_write",
        "output",
        "cost_usd",
      ];
      download(`postern-spend-${period.from}-to-${period.to}.csv`, csv([columns, ...cells]));
    },
  });
}
