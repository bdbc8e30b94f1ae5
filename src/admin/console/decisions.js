// A list of audit lines, alone or among a session's events.

/** @import {AdminEvent, Decision, Line, Query, Status} from "./types" */
/** @import {Tone} from "./parts.js" */
import { useMemo, useRef, useState } from "preact/hooks";
import { describe } from "./events.js";
import { Feed } from "./feed.js";
import { fixedFilters, searchField, select } from "./filters.js";
import { actorName, cost, joined, moment, target } from "./format.js";
import { OFTEN, useLoad } from "./load.js";
import { badge, loaded, note } from "./parts.js";
import { here } from "./route.js";
import { html } from "./view.js";

const PAGE = 50;
const OUTCOMES = { "": "All decisions", deny: "Refused", allow: "Allowed", observe: "Observed" };
/** A rule is given as `FILE:LINE TEXT`. */
const FOLDERS = /^[^:]*\//;

/** The line that was last chosen, so that its details open without a search. */
export const chosen = { decision: /** @type {Decision | undefined} */ (undefined) };

/** @param {Line} line */
export function outcome({ decision, code, error, status = 0 }) {
  /** @type {[boolean, string, Tone][]} */
  const cases = [
    [decision === "deny", "refused", "bad"],
    [decision === "observe", "observed", "warn"],
    [Boolean(code) || error === "upstream_failed" || status >= 500, "failed", "warn"],
  ];
  const [, text, tone] = cases.find(([holds]) => holds) ?? [true, "allowed", "good"];
  return badge(text, tone);
}

/**
 * @param {Decision} decision
 * @param {boolean} namesSession
 */
export function decisionRow(decision, namesSession) {
  const { line, cursor } = decision;
  const { verb, place } = target(line);
  const why = joined(
    namesSession && (line.session ?? line.source),
    line.count && `${line.count} times`,
    line.message ?? line.model ?? line.rule?.replace(FOLDERS, "") ?? line.service,
    line.error,
  );
  const choose = () => {
    chosen.decision = decision;
  };
  return html`
    <li key=${cursor}>
      <a class="entry" href=${here({ request: line.request_id })} onClick=${choose}>
        <time>${moment(line.time)}</time>
        ${outcome(line)}
        <span class="what"><b>${verb}</b> ${place}</span>
        <small class="result">${line.cost_usd ? cost(line.cost_usd, line.tokens) : line.status}</small>
        <small class="why">${why}</small>
      </a>
    </li>`;
}

/** @param {AdminEvent} event */
const eventRow = (event) => html`
  <li key=${event.id}>
    <div class="entry event">
      <time>${moment(event.time)}</time>
      ${badge(event.type.split(".")[0])}
      <span class="what">${describe(event)}</span>
      <small class="why">by ${actorName(event.actor)}</small>
    </div>
  </li>`;

/**
 * @param {object} props
 * @param {Record<string, string>} props.params
 * @param {Status | undefined} props.status
 * @param {string} [props.session] It is then that session's timeline.
 * @param {string} [props.since]
 * @param {AdminEvent[]} [props.events]
 */
export function DecisionList({ params, status, session, since, events = [] }) {
  const { search, decision, pool, profile } = params;
  /** @type {Query} */
  const filter = { search, decision, pool, profile, session };
  const [isPaused, setPaused] = useState(false);
  const last = useRef(/** @type {Feed | undefined} */ (undefined));
  // While paused, a new filter searches the same part of the log.
  const make = () => new Feed(filter, isPaused ? last.current?.end : undefined, since);
  const feed = useMemo(make, Object.values(filter));
  last.current = feed;
  const [more, setMore] = useState({ feed, wanted: PAGE });
  const wanted = more.feed === feed ? more.wanted : PAGE;
  const list = useLoad(
    () => feed.advance(wanted, isPaused),
    [feed, wanted, isPaused],
    ({ isSearching }) => (isSearching ? 0 : OFTEN / 2),
  );

  const body = loaded(list, ({ rows, hasOlder, isSearching, isWhole, reached, isFromFile }) => {
    const oldest = isWhole ? "" : (rows.at(-1)?.line.time ?? reached ?? "");
    const isListed = (/** @type {AdminEvent} */ { type, data }) =>
      type === "session.host_refused" && rows.some(({ line }) => line.host === data.host);
    const among = events.filter((it) => !search && !decision && it.time >= oldest && !isListed(it));
    const entries = [
      ...rows.map((it) => ({ time: it.line.time, view: decisionRow(it, !session) })),
      ...among.map((it) => ({ time: it.time, view: eventRow(it) })).reverse(),
    ];
    if (session) entries.sort((a, b) => Date.parse(b.time) - Date.parse(a.time));
    const limits = joined(
      isSearching ? "Searching…" : !isWhole && reached && `Searched back to ${moment(reached)}`,
      !isFromFile &&
        "Only the last 4 MiB since the start are held: for more, write the audit log to a file",
      status?.in_fleet && "Requests that other nodes served are in their own logs",
    );
    const older = () => setMore({ feed, wanted: wanted + PAGE });
    return html`
      <ol class="entries">${entries.map((it) => it.view)}</ol>
      ${rows.length === 0 && !isSearching && note(search || decision ? "No request matches." : "The audit log has no requests to show.")}
      ${
        (limits || hasOlder) &&
        html`<div class="pager">
          <span>${limits}</span>
          ${hasOlder && !isSearching && html`<button id="older" onClick=${older}>Look further back</button>`}
        </div>`
      }`;
  });
  return html`
    <div class="toolbar">
      ${searchField("search", session ? "Host, path, model or request id" : "Host, path, session, model or request id", search)}
      ${fixedFilters(params, "pool", "profile")}
      ${select("decision", "Decision", decision ?? "", OUTCOMES)}
      <button id="pause" aria-pressed=${isPaused} onClick=${() => setPaused(!isPaused)}>
        <i class="dot ${isPaused ? "plain" : "good"}" />${isPaused ? "Resume" : "Pause"}
      </button>
    </div>
    ${body}`;
}
