// The budgets that sessions share.

/** @import {Identity, PageProps, Pool} from "../types" */
import { change, may, read } from "../api.js";
import { askPoolBudget } from "../budgets.js";
import { ask } from "../dialog.js";
import { searchField } from "../filters.js";
import { dollars } from "../format.js";
import { OFTEN, SELDOM, useLoad } from "../load.js";
import {
  badge,
  banner,
  card,
  heading,
  loaded,
  meter,
  pageNumber,
  pager,
  poolLink,
  shareOf,
  table,
  tile,
} from "../parts.js";
import { bounds, lastDays, spendChart, totalCost } from "../report.js";
import { address } from "../route.js";
import { html } from "../view.js";
import { sessionTable } from "./sessions.js";

const PAGE = 50;

/** @param {Pool} pool */
const resets = ({ period }) => (period ? `resets each ${period}` : "never resets");
/** @param {Pool} pool */
const left = (pool) => dollars(Math.max(0, Number(pool.budget_usd) - Number(pool.spent_usd)));

/** @param {Pool[]} pools */
export function fullestFirst(pools) {
  const rank = (/** @type {Pool} */ it) =>
    Number(it.exhausted) + shareOf(it.spent_usd, it.budget_usd);
  return pools.toSorted((a, b) => rank(b) - rank(a));
}

/**
 * @param {Pool[]} pools
 * @param {string} empty
 */
export const poolTable = (pools, empty, columns = 3) =>
  table(
    pools,
    (it) => it.name,
    empty,
    /** @type {import("../parts.js").Column<Pool>[]} */ ([
      [
        "Pool",
        "",
        (it) =>
          html`${poolLink(it.name)} ${it.exhausted && badge("exhausted", "bad")}<small class="line">${resets(it)}</small>`,
      ],
      ["Spend", "budget", (it) => meter(it.spent_usd, it.budget_usd)],
      ["Left", "number wide", left],
    ]).slice(0, columns),
  );

/**
 * @param {Identity} me
 * @param {Pool} pool
 */
export const poolBanner = (me, pool) =>
  pool.exhausted &&
  banner(
    "pool-exhausted",
    "bad",
    html`<b>The pool ${poolLink(pool.name)} is out of money.</b> It has ${left(pool)} left of ${dollars(pool.budget_usd)}, and refuses the model calls that could cost more.`,
    html`<button disabled=${!may(me).managePools} onClick=${() => askPoolBudget(pool)}>Raise it</button>`,
  );

/** @param {PageProps} props */
export function PoolsPage({ me, params }) {
  const [page, search] = [pageNumber(params), params.search?.toLowerCase() ?? ""];
  const list = loaded(
    useLoad(() => read("pools"), [], 2 * OFTEN),
    ({ pools }) => {
      const matching = pools.filter((it) => it.name.toLowerCase().includes(search));
      const rest = fullestFirst(matching).slice((page - 1) * PAGE);
      return [
        poolTable(rest.slice(0, PAGE), search ? "No pool matches." : "No pools."),
        pager(page, PAGE, rest.length),
      ];
    },
  );
  const add = html`<button id="new-pool" class="primary" disabled=${!may(me).managePools} onClick=${() => askPoolBudget()}>New pool</button>`;
  return [
    heading("Pools", "Budgets that sessions share, the fullest first.", add),
    card(
      "pools",
      null,
      null,
      html`<div class="toolbar">${searchField("search", "Name", params.search)}</div>${list}`,
    ),
  ];
}

/** @param {PageProps} props */
export function PoolPage({ me, name }) {
  const found = useLoad(() => read("pools/{}", { name }), []);
  const period = lastDays(30);
  const days = useLoad(
    () => read("usage/report", { pool: name, by: "day", ...bounds(period) }),
    [period.to],
    SELDOM,
  );
  const active = useLoad(
    () => read("sessions", { pool: name, state: "active", order: "spend", limit: 10 }),
    [],
  );
  const remove = () =>
    ask({
      title: "Delete this pool?",
      action: "Delete",
      isDestructive: true,
      body: html`<code class="block">${name}</code><p>Its ledger entries and events stay.</p>`,
      submit: () => change("DELETE", `pools/${name}`).then(() => location.assign(address("pools"))),
    });
  const cannot = !may(me).managePools || !found.data;
  const actions = html`
    <button id="raise" disabled=${cannot} onClick=${() => askPoolBudget(found.data)}>Change budget</button>
    <button id="delete" class="bad" disabled=${cannot} onClick=${remove}>Delete</button>`;
  const link = (/** @type {string} */ page, /** @type {string} */ text) =>
    html`<a href=${address(page, { pool: name })}>${text}</a>`;
  return [
    heading(
      html`<span class="name">${name}</span>`,
      found.data && `A pool that ${resets(found.data)}.`,
      actions,
    ),
    loaded(
      found,
      (pool) => html`
      ${poolBanner(me, pool)}
      <div class="tiles">
        <div class="tile" id="spend"><span>Spend</span>${meter(pool.spent_usd, pool.budget_usd)}</div>
        ${tile("left", "Left", left(pool))}
        ${tile("held", "Held", dollars(pool.held_usd), "for calls that are running")}
        ${tile("recent", "Last 30 days", days.data && dollars(totalCost(days.data.rows)))}
      </div>
      ${card(
        "days",
        "Spend by day",
        link("spend", "Break it down"),
        loaded(days, ({ rows }) => spendChart(period, rows)),
      )}
      ${card(
        "sessions",
        "Active sessions that spend most",
        [link("events", "Events"), link("sessions", "All sessions")],
        loaded(active, ({ sessions }) => sessionTable(sessions, "It has no active session.")),
      )}`,
    ),
  ];
}
