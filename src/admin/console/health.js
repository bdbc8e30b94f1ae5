// Whether Postern responds, and what is wrong with the node.

/** @import {Identity, Status} from "./types" */
/** @import {Loaded} from "./load.js" */
import { useRef, useState } from "preact/hooks";
import { change, may, read, Unreachable } from "./api.js";
import { counted, DAY_MS, moment } from "./format.js";
import { useLoad } from "./load.js";
import { banner } from "./parts.js";
import { html, preformatted } from "./view.js";

const CA_WARNING_DAYS = 30;
/** A node that hangs is as good as one that has stopped. */
const TIMEOUT_MS = 8000;

/** @typedef {Loaded<Status | null>} Health The status is null if the token may not see it. */

/**
 * @param {Identity} me
 * @returns {Health}
 */
export function useHealth(me) {
  return useLoad(async () => {
    const options = { signal: AbortSignal.timeout(TIMEOUT_MS) };
    if (may(me).seeNode) return read("status", {}, options);
    await read("whoami", {}, options);
    return null;
  }, []);
}

/** @param {Health} health */
export const isDown = ({ error }) => error instanceof Unreachable;

/**
 * Each check's name, whether it passes, and what it means if it does not.
 * @param {Status} status
 * @returns {[string, boolean, string][]}
 */
function checks(status) {
  const days = Math.max(0, Math.floor((Date.parse(status.ca_expires_at) - Date.now()) / DAY_MS));
  return [
    ["Serving", status.ready, status.firewall_problem ?? "This node is not ready for requests."],
    [
      "Config",
      status.last_reload_ok,
      "The last reload failed, so the config before it is still in force.",
    ],
    ["Store", status.store_up, "The store cannot be written. Model calls and changes are refused."],
    ["Secrets", status.vault_up, "A secret cannot be read. Run postern doctor to see which."],
    ["Audit log", status.audit_up, "The audit log cannot be written, so requests are refused."],
    [
      "CA",
      days >= CA_WARNING_DAYS,
      `The CA expires in ${counted(days, "day")}. Run postern ca rotate.`,
    ],
  ];
}

/** @param {Health} health */
export function healthLights(health) {
  const lights = (health.data ? checks(health.data) : []).map(([name, passes]) => {
    const [tone, state] = isDown(health)
      ? ["plain", "unknown"]
      : passes
        ? ["good", "fine"]
        : ["bad", "failing"];
    return html`<li title="${name}: ${state}"><i class="dot ${tone}" role="img" aria-label=${state} />${name}</li>`;
  });
  return html`<ul id="health">${lights}</ul>`;
}

/** @param {{me: Identity, health: Health}} props */
export function HealthBanners({ me, health }) {
  const { data: status, loadedAt } = health;
  const knownStart = useRef(status?.started_at);
  const [, redraw] = useState({});
  if (isDown(health)) {
    const since = loadedAt && ` The figures below are from ${moment(loadedAt)}.`;
    const text = html`<b>Postern is not responding.</b> It has stopped, or cannot be reached.${since} This page keeps trying.`;
    return banner("down", "bad", text);
  }
  if (health.error) return banner("down", "bad", health.error.message);
  if (!status) return null;
  knownStart.current ??= status.started_at;
  const dismiss = () => {
    knownStart.current = status.started_at;
    redraw({});
  };
  const restart = html`<b>Postern restarted at ${moment(status.started_at)}.</b> This node's request counts and refused hosts begin again from zero. Sessions, spend and events are kept.`;
  // A failure shows as the status's own error.
  const reload = () => change("POST", "reload").catch(() => dispatchEvent(new Event("changed")));
  const problems = checks(status).map(([name, passes, problem]) => {
    if (passes) return null;
    if (name !== "Config") return banner(`check-${name}`, "bad", problem);
    const mistakes = status.reload_error
      ? preformatted(status.reload_error, "block")
      : " The mistakes are in Postern's log, and are shown here to an admin.";
    const again =
      me.role === "admin" && html`<button id="reload" onClick=${reload}>Reload</button>`;
    return banner("reload-failed", "bad", html`<b>${problem}</b>${mistakes}`, again);
  });
  return [
    knownStart.current !== status.started_at &&
      banner("restarted", "warn", restart, html`<button onClick=${dismiss}>Dismiss</button>`),
    problems,
  ];
}
