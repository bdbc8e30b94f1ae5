// Events, in words.

/** @import {AdminEvent} from "./types" */
import { counted, dollars, permission } from "./format.js";

/** @param {unknown} amount */
const budget = (amount) => (typeof amount === "string" ? dollars(amount) : "none");

/** @param {AdminEvent["data"]} data */
function differences({ old, new: now }) {
  const keys = Object.keys(now).filter(
    (key) => JSON.stringify(old[key]) !== JSON.stringify(now[key]),
  );
  const show = (/** @type {unknown} */ it) => (typeof it === "string" ? it : JSON.stringify(it));
  const changes = keys.map((key) =>
    key === "budget_usd"
      ? `budget from ${budget(old[key])} to ${budget(now[key])}`
      : `${key} from ${show(old[key] ?? "none")} to ${show(now[key] ?? "none")}`,
  );
  return `Changed ${changes.join(", ")}`;
}

/** @type {Record<string, string>} */
const DECIDED = { once: "Approved once", session: "Approved for the session", deny: "Denied" };

/** @type {Record<string, (data: AdminEvent["data"]) => string>} */
const WORDS = {
  "session.created": (it) => `Started with the profile ${it.profile}`,
  "session.resumed": (it) => `Resumed with the profile ${it.profile}`,
  "session.changed": differences,
  "session.ended": (it) => `Ended, having spent ${dollars(it.cost_usd)}`,
  "session.expired": (it) => `Expired, having spent ${dollars(it.cost_usd)}`,
  "session.credentials_read": () => "Its credentials were read",
  "session.capture_read": () => "Its capture was read",
  "session.token_rotated": () => "Its token was rotated",
  "session.secrets_changed": (it) => `Changed the secrets ${[...it.set, ...it.removed].join(", ")}`,
  "session.host_refused": (it) => `First refused at ${it.host}:${it.port} (${it.code})`,
  "grant.added": (it) => `Granted ${permission(it)}`,
  "grant.revoked": (it) => `Revoked ${permission(it)}`,
  "pool.created": (it) => `Made with a budget of ${dollars(it.budget_usd)}`,
  "pool.changed": differences,
  "pool.deleted": (it) => `Deleted, having spent ${dollars(it.spent_usd)}`,
  "budget.threshold": (it) =>
    `Reached ${it.percent}% of the ${it.scope}'s ${dollars(it.budget_usd)}`,
  "approval.opened": (it) => `Asked for approval: ${it.summary}`,
  "approval.decided": (it) =>
    it.budget_usd ? `Approved a budget of ${dollars(it.budget_usd)}` : DECIDED[it.decision],
  "approval.used": () => "Used an approval",
  "approval.expired": () => "An approval expired",
  "policy.changed": (it) => `${it.node} loaded the config ${it.new.slice(0, 8)} (${it.trigger})`,
  "admin.login_failed": (it) =>
    `${counted(it.count, "wrong token")} from ${it.address ?? "a client"}`,
  "token.created": (it) => `Made the ${it.role} token ${it.name}`,
  "token.revoked": (it) => `Revoked the ${it.role} token ${it.name}`,
  "login.created": (it) => `Logged in to ${it.service} as ${it.account}`,
  "login.removed": (it) => `Logged out of ${it.service} as ${it.account}`,
  "login.lost": (it) => `Lost the login to ${it.service} as ${it.account} (${it.reason})`,
};

/** @param {AdminEvent} event */
export const describe = ({ type, data }) =>
  WORDS[type]?.(data) ?? `${type} ${JSON.stringify(data)}`;
