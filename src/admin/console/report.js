// Spend over whole UTC days, which the store has ready.

/** @import {ReportRow} from "./types" */
import { h } from "preact";
import { BarChart } from "./chart.js";
import { DAY_MS, dayName, dollars, isoDay } from "./format.js";

/** @typedef {{from: string, to: string}} Period Both days are included. */

/** A longer period has a bar for each month. */
const MAX_DAYS_DRAWN = 100;
export const COLOURS = ["c1", "c2", "c3", "c4", "c5"];

/**
 * @param {number} count
 * @returns {Period}
 */
export const lastDays = (count) => ({
  from: isoDay(Date.now() - (count - 1) * DAY_MS),
  to: isoDay(Date.now()),
});

/**
 * @param {number} back Zero is this month, up to today.
 * @returns {Period}
 */
export function month(back) {
  const now = new Date();
  const start = (/** @type {number} */ n) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - n);
  return { from: isoDay(start(back)), to: isoDay(Math.min(+now, start(back - 1) - 1)) };
}

/** @param {Period} period */
export const bounds = ({ from, to }) => ({
  since: new Date(from).toISOString(),
  until: new Date(Date.parse(to) + DAY_MS).toISOString(),
});

/** @param {ReportRow[]} rows */
export const totalCost = (rows) => rows.reduce((sum, row) => sum + Number(row.cost_usd), 0);

/**
 * @param {Period} period
 * @param {ReportRow[]} rows By day, and then by the key of `stacks` if there are any.
 * @param {{key: string | null, name: string}[]} [stacks]
 */
export function spendChart({ from, to }, rows, stacks = []) {
  const place = (/** @type {ReportRow} */ { keys }) => stacks.findIndex((it) => it.key === keys[1]);
  const series = stacks.map(({ name }, n) => ({ name, colour: COLOURS[n] }));
  if (stacks.length === 0) series.push({ name: "Spend", colour: COLOURS[0] });
  else if (rows.some((row) => place(row) < 0)) series.push({ name: "Others", colour: "rest" });

  const days = (Date.parse(to) - Date.parse(from)) / DAY_MS + 1;
  const label = (/** @type {string} */ day) =>
    days > MAX_DAYS_DRAWN ? day.slice(0, 7) : dayName(day);
  /** @type {Map<string, number[]>} */
  const sums = new Map();
  for (let day = 0; day < days; day++) {
    sums.set(
      label(isoDay(Date.parse(from) + day * DAY_MS)),
      series.map(() => 0),
    );
  }
  for (const row of rows) {
    const values = sums.get(label(row.keys[0] ?? from));
    if (values) values[place(row) < 0 ? series.length - 1 : place(row)] += Number(row.cost_usd);
  }
  const bars = [...sums].map(([label, values]) => ({ label, values }));
  return h(BarChart, { title: "Spend over time", series, bars, format: dollars });
}
