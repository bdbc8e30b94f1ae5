// What several pages are built from.

/** @import {View} from "preact" */
/** @import {Loaded} from "./load.js" */
import { h } from "preact";
import { useState } from "preact/hooks";
import { Unreachable } from "./api.js";
import { count, dollars, percent } from "./format.js";
import { icon } from "./icons.js";
import { address, here } from "./route.js";
import { html } from "./view.js";

/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */

/**
 * @param {View} title
 * @param {View} [about]
 * @param {View} [actions]
 */
export const heading = (title, about, actions) => html`
  <header class="heading">
    <div><h1 tabindex="-1">${title}</h1>${about && html`<p>${about}</p>`}</div>
    <div class="actions">${actions}</div>
  </header>`;

/**
 * @param {string} id
 * @param {View} title
 * @param {View} actions
 * @param {View} body
 */
export const card = (id, title, actions, body) => html`
  <section class="card" id=${id}>
    ${
      (title || actions) &&
      html`<header>${title && html`<h2>${title}</h2>`}<div class="actions">${actions}</div></header>`
    }
    ${body}
  </section>`;

/**
 * Draws what has loaded, greyed while it is out of date. The shell reports a Postern that is down.
 * @template T
 * @param {Loaded<T>} state
 * @param {(data: T) => View} draw
 */
export function loaded({ data, error, isBusy }, draw) {
  const kind = error instanceof Unreachable ? "unreachable" : "failure";
  return html`
    <div class="loaded" aria-busy=${isBusy}>
      ${error && html`<p class=${kind} role="alert">${sentence(error.message)}</p>`}
      <div class=${error ? "stale" : ""}>
        ${data === undefined ? note(error ? "Not loaded." : "Loading…") : draw(data)}
      </div>
    </div>`;
}

/**
 * A first word such as a host name stays as it is.
 * @param {string} text
 */
export const sentence = (text) =>
  text.replace(/^[a-z](?=[a-z]*( |$))/, (first) => first.toUpperCase());

/** @param {View[]} text */
export const note = (...text) => html`<p class="note">${text}</p>`;

/**
 * Shows what is between backticks as code.
 * @param {string} text
 */
export const withCode = (text) =>
  sentence(text)
    .split("`")
    .map((part, place) => (place % 2 ? html`<code>${part}</code>` : part));

/**
 * @param {string} text
 * @param {Tone} [tone]
 */
export const badge = (text, tone = "plain") => html`<span class="badge ${tone}">${text}</span>`;

/**
 * @param {string} id
 * @param {Tone} tone
 * @param {View} text
 * @param {View} [action]
 */
export const banner = (id, tone, text, action) => html`
  <div class="banner ${tone}" id=${id} key=${id} role="status">
    ${icon("warning")}<div>${text}</div>${action}
  </div>`;

/**
 * @param {string} id
 * @param {string} label
 * @param {View} value
 * @param {View} [detail]
 * @param {string} [href]
 */
export function tile(id, label, value, detail, href) {
  return html`
    <${href ? "a" : "div"} class="tile" id=${id} href=${href}>
      <span>${label}</span><strong>${value ?? "–"}</strong><small>${detail}</small>
    <//>`;
}

/**
 * @param {string | number} spent
 * @param {string} budget
 */
export const shareOf = (spent, budget) => (Number(budget) > 0 ? Number(spent) / Number(budget) : 1);

/**
 * @param {string} spent
 * @param {string | null} budget
 */
export function meter(spent, budget, text = dollars(spent)) {
  if (budget === null) return html`<div class="meter">${text} <small>with no cap</small></div>`;
  const share = shareOf(spent, budget);
  const tone = share >= 0.95 ? "bad" : share >= 0.75 ? "warn" : "good";
  return html`
    <div class="meter" title="$${spent}">
      <span>${text} <small>of ${dollars(budget)}</small></span>
      <small>${percent(share)}</small>
      <progress class=${tone} value=${Math.min(share, 1)} aria-label="Share of the budget spent" />
    </div>`;
}

/**
 * A column's heading, and the class of its cells: `number`, or `wide` to leave it out on a phone.
 * @template Row
 * @typedef {[string, string, (row: Row) => View]} Column
 */

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string | number} key
 * @param {string} empty
 * @param {Column<Row>[]} columns
 */
export function table(rows, key, empty, columns) {
  if (rows.length === 0) return note(empty);
  const cells = (/** @type {Row} */ row) =>
    columns.map(([, kind, draw]) => html`<td class=${kind}>${draw(row)}</td>`);
  return html`
    <table>
      <thead><tr>${columns.map(([title, kind]) => html`<th class=${kind}>${title}</th>`)}</tr></thead>
      <tbody>${rows.map((row) => html`<tr key=${key(row)}>${cells(row)}</tr>`)}</tbody>
    </table>`;
}

/**
 * Leaves out those that have no value.
 * @param {Record<string, View>} entries
 */
export function facts(entries) {
  const given = Object.entries(entries).filter(([, it]) => (Array.isArray(it) ? it.length : it));
  return html`<dl>${given.map(([term, it]) => html`<dt>${term}</dt><dd>${it}</dd>`)}</dl>`;
}

/** @param {Record<string, string>} labels */
export const chips = (labels) =>
  Object.entries(labels).map(([key, value]) => html`<span class="chip">${key}=${value}</span>`);

/** @param {string | null | undefined} id */
export const sessionLink = (id) =>
  id && html`<a class="name" href=${address(`sessions/${id}`)}>${id}</a>`;

/** @param {string | null | undefined} name */
export const poolLink = (name) =>
  name && html`<a class="name" href=${address(`pools/${name}`)}>${name}</a>`;

/** @param {Record<string, string>} params */
export const pageNumber = ({ page }) => (/^[1-9]\d{0,8}$/.test(page ?? "") ? Number(page) : 1);

/**
 * @param {number} page
 * @param {number} size
 * @param {number} found How many there are from this page on. One more than `size` is enough.
 */
export function pager(page, size, found) {
  if (page === 1 && found <= size) return null;
  const first = (page - 1) * size;
  return html`
    <nav class="pager" aria-label="Pages">
      <span>${found > 0 && `${count(first + 1)} to ${count(first + Math.min(found, size))}`}</span>
      ${page > 1 && html`<a class="button" rel="prev" href=${here({ page: page - 1 })}>Previous</a>`}
      ${found > size && html`<a class="button" rel="next" href=${here({ page: page + 1 })}>Next</a>`}
    </nav>`;
}

/**
 * For lists that are paged by a cursor.
 * @param {string | undefined} before
 * @param {number | false | null} next
 */
export const olderPager = (before, next) =>
  Boolean(before || next) &&
  html`
    <nav class="pager" aria-label="Pages">
      <span />
      ${before && html`<a class="button" href=${here({ before: "" })}>Newest</a>`}
      ${next && html`<a class="button" rel="next" href=${here({ before: next })}>Older</a>`}
    </nav>`;

/** @param {string} text */
export const copyButton = (text) => h(CopyButton, { text });

/** @param {{text: string}} props */
function CopyButton({ text }) {
  const [isCopied, setCopied] = useState(false);
  const copy = async () => {
    await navigator.clipboard.writeText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  };
  // Browsers have no clipboard for plain HTTP from another machine.
  return (
    isSecureContext &&
    html`<button class="quiet" type="button" aria-label="Copy" title="Copy" onClick=${copy}>
      ${icon(isCopied ? "check" : "copy")}
    </button>`
  );
}
