// Numbers, times and names, as they are shown.

/** @import {Actor, Line, Tokens} from "./types" */

export const DAY_MS = 86_400_000;
const PERMISSIONS = ["allow", "service", "repo", "push", "mcp_tool", "tunnel"];

/** @param {Intl.NumberFormatOptions} options */
const numbers = (options) => new Intl.NumberFormat("en", options).format;
const cents = numbers({ style: "currency", currency: "USD" });
const fractions = numbers({ style: "currency", currency: "USD", maximumSignificantDigits: 2 });
export const count = numbers({ maximumFractionDigits: 1 });
export const short = numbers({ notation: "compact", maximumFractionDigits: 1 });
export const percent = numbers({ style: "percent" });

/** @param {string | number} amount */
export function dollars(amount) {
  const value = Number(amount);
  return value > 0 && value < 0.01 ? fractions(value) : cents(value);
}

/**
 * Calls whose model has no price are entered at nothing, which is not what they cost.
 * @param {string} amount
 * @param {Tokens | null | undefined} tokens
 */
export const cost = (amount, tokens) =>
  !Number(amount) && tokens && tokenSum(tokens) > 0 ? "unpriced" : dollars(amount);

/** @param {Tokens} tokens */
export const tokenSum = (tokens) => Object.values(tokens).reduce((sum, some) => sum + some, 0);

/** @param {Tokens} tokens */
export function tokenKinds({ input, cache_read, cache_write, output }) {
  const kinds = { in: input, "from cache": cache_read, "to cache": cache_write, out: output };
  const used = Object.entries(kinds).filter(([, some]) => some > 0);
  return used.map(([kind, some]) => `${short(some)} ${kind}`).join(", ");
}

/**
 * @param {number} amount
 * @param {string} noun
 */
export const counted = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const step = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${count(size / 1024 ** step)} ${["B", "KiB", "MiB", "GiB", "TiB"][step]}`;
}

/** @param {number} ms */
export const duration = (ms) => (ms < 1000 ? `${count(ms)} ms` : `${count(ms / 1000)} s`);

/** @param {string | number} time */
export const clock = (time) => new Date(time).toTimeString().slice(0, 8);

const localDay = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" }).format;
const utcDay = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

/**
 * With the day, unless that is today.
 * @param {string | number} time
 */
export function moment(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? clock(time) : `${localDay(date)}, ${clock(time)}`;
}

/** @param {number} time */
export const isoDay = (time) => new Date(time).toISOString().slice(0, 10);
/** @param {string} day */
export const dayName = (day) => utcDay.format(new Date(day));

/** @param {string} time */
export function relative(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const units = { d: 86_400, h: 3600, min: 60, s: 1 };
  const unit = Object.entries(units).find(([, size]) => Math.abs(seconds) >= Math.max(size, 5));
  if (!unit) return "now";
  const span = `${Math.floor(Math.abs(seconds) / unit[1])} ${unit[0]}`;
  return seconds > 0 ? `${span} ago` : `in ${span}`;
}

/** @param {Actor} actor */
export const actorName = ({ kind, name }) =>
  name ?? { system: "Postern", session: "the sandbox" }[kind] ?? kind;

/** @param {object} grant Anything with the one field that names a permission. */
export function permission(grant) {
  const found = Object.entries(grant).find(([key]) => PERMISSIONS.includes(key));
  return found?.join(" ") ?? "";
}

/**
 * What was asked for. A kind with no method, such as a tunnel, is named in its place.
 * @param {Line} line
 */
export function target({ method, kind, host = "", port, path = "", database }) {
  const hasPort = port && !(method && [80, 443].includes(port));
  const rest = database ? `/${database}` : path;
  return { verb: method ?? kind, place: `${host}${hasPort ? `:${port}` : ""}${rest}` };
}

/** @param {unknown[]} parts */
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
