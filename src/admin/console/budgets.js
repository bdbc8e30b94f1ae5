// Changing the budget of a session or a pool.

/** @import {Pool, Session} from "./types" */
import { change, read } from "./api.js";
import { ask, choiceField, textField, Warning } from "./dialog.js";
import { dollars } from "./format.js";
import { html } from "./view.js";

const PERIODS = { "": "Never", day: "Each UTC day", month: "Each UTC month" };
const MAX_DOLLARS = 9e9;

/**
 * The amount as the API takes it. A comma is refused, as it is a decimal point to many.
 * @param {string} typed
 * @param {string} spent
 * @param {boolean} isConfirmed
 */
export function parseBudget(typed, spent, isConfirmed) {
  const amount = typed.replace(/^\$\s*/, "");
  if (amount.includes(",")) throw new Error("Write the amount without commas: 1000, or 2.50.");
  if (!/^(\d+\.?\d{0,9}|\.\d{1,9})$/.test(amount)) {
    throw new Error("Write an amount of dollars, such as 25 or 2.50.");
  }
  if (Number(amount) > MAX_DOLLARS) throw new Error("A budget is at most $9 billion.");
  if (Number(amount) <= Number(spent) && !isConfirmed) {
    throw new Warning(`${dollars(spent)} is spent already, so every model call would be refused.`);
  }
  return amount;
}

/** @param {Session} session */
export function askSessionBudget({ id, budget_usd, usage }) {
  ask({
    title: "Change the budget",
    action: "Save",
    body: html`
      <p><b class="name">${id}</b> has spent ${dollars(usage.cost_usd)}. The budget includes that.</p>
      ${textField("amount", "Budget in dollars", budget_usd ?? "")}`,
    async submit({ amount }, isConfirmed) {
      const spent = (await read("sessions/{}", { name: id })).usage.cost_usd;
      const body = { budget_usd: parseBudget(amount, spent, isConfirmed) };
      await change("PATCH", `sessions/${id}`, body);
    },
  });
}

/** @param {Pool} [pool] Without one, it asks for a new pool. */
export function askPoolBudget(pool) {
  ask({
    title: pool ? "Change the pool's budget" : "New pool",
    action: "Save",
    body: html`
      ${
        pool
          ? html`<p><b class="name">${pool.name}</b> has spent ${dollars(pool.spent_usd)}. The budget includes that.</p>`
          : textField("name", "Name")
      }
      ${textField("amount", "Budget in dollars", pool?.budget_usd)}
      ${choiceField("resets", "Spend starts again from zero", PERIODS, pool?.period ?? "")}`,
    async submit({ name = pool?.name ?? "", amount, resets }, isConfirmed) {
      if (!/^[a-z0-9][\w.-]*$/i.test(name)) {
        throw new Error(
          "A name has only letters, digits, `-`, `_` and `.`, and starts with a letter or digit.",
        );
      }
      const now = (await read("pools")).pools.find((it) => it.name === name);
      if (now && !pool) throw new Error(`There is a pool ${name} already.`);
      const budget_usd = parseBudget(amount, now?.spent_usd ?? "0", isConfirmed);
      await change("PUT", `pools/${name}`, { budget_usd, period: resets || null });
    },
  });
}
