// Calls to the admin API.

/** @import {Identity, Query, Reads} from "./types" */

// Kept for this tab alone. It is no cookie, so no other site can make the browser send it.
const TOKEN = "postern-token";
const TIMEOUT_MS = 130_000;

export class Unauthorized extends Error {}
export class Unreachable extends Error {}

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

export function signOut() {
  token.forget();
  location.reload();
}

/**
 * Leaves out what is empty, which the API would refuse.
 * @param {Query} query
 */
export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([key, value]) =>
    [value].flat().flatMap((one) => (one || one === 0 ? [[key, `${one}`]] : [])),
  );
  return pairs.length > 0 ? `?${new URLSearchParams(pairs)}` : "";
}

/**
 * @param {string} target
 * @param {RequestInit} [options]
 */
export async function send(target, options) {
  const headers = { authorization: `Bearer ${token.get()}` };
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(`v1/${target}`, { signal, ...options, headers }).catch(() => null);
  if (response?.ok) return response;
  if (response?.status === 401) throw new Unauthorized("That is not this Postern's token.");
  const message = (await response?.json().catch(() => null))?.error?.message;
  // Any other error comes from a load balancer in front of Postern.
  throw message ? new Error(message) : new Unreachable("Postern is not responding.");
}

/**
 * @template {keyof Reads} Path
 * @param {Path} path
 * @param {Query} [query] Its `name` fills the `{}` of the path.
 * @param {RequestInit} [options]
 * @returns {Promise<Reads[Path]>}
 */
export async function read(path, { name, ...query } = {}, options = {}) {
  const target = path.replace("{}", () => encodeURIComponent(`${name}`));
  return (await send(target + queryString(query), options)).json();
}

/**
 * @param {string} method
 * @param {string} target
 * @param {object} [body]
 */
export async function change(method, target, body) {
  await send(target, { method, body: JSON.stringify(body) });
  dispatchEvent(new Event("changed"));
}

/**
 * What the token may do. The API checks it again.
 * @param {Identity} me
 */
export const may = (me) => ({
  manage: !me.read_only,
  managePools: !me.read_only && !me.pool,
  approve: me.role === "approver" || me.role === "admin",
  readCaptures: me.role === "admin",
  // `postern console` serves a user's runs from a process that is not their proxy.
  seeNode: !me.pool && !isOfRuns(me),
});

/** @param {Identity} me */
export const isOfRuns = (me) => me.actor.kind === "user";
