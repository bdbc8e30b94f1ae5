// One session: what it did, what that cost, and what it may do.

/** @import {Identity, PageProps, Session} from "../types" */
import { h } from "preact";
import { change, may, read, send } from "../api.js";
import { askSessionBudget } from "../budgets.js";
import { Conversation } from "../conversation.js";
import { DecisionList } from "../decisions.js";
import { ask } from "../dialog.js";
import { download } from "../download.js";
import {
  bytes,
  cost,
  count,
  counted,
  dollars,
  moment,
  relative,
  short,
  tokenKinds,
  tokenSum,
} from "../format.js";
import { Grants } from "../grants.js";
import { icon } from "../icons.js";
import { OFTEN, useLoad } from "../load.js";
import {
  banner,
  card,
  chips,
  copyButton,
  facts,
  heading,
  loaded,
  poolLink,
  shareOf,
  table,
  tile,
} from "../parts.js";
import { address } from "../route.js";
import { html } from "../view.js";
import { poolBanner } from "./pools.js";
import { sessionMeter, stateBadge } from "./sessions.js";

const EVENTS = 200;

/** @param {PageProps} props */
export function SessionPage({ me, status, name, params }) {
  const found = useLoad(() => read("sessions/{}", { name }), []);
  const latest = { session: name, recent: EVENTS, limit: EVENTS };
  const events = useLoad(() => read("events", latest), []).data?.events;
  const session = found.data;
  const title = html`<span class="name">${name}</span>${copyButton(name)}${session && stateBadge(session)}`;
  const isTalk = params.tab === "conversation" && may(me).readCaptures;
  const tab = (/** @type {string} */ text, /** @type {boolean} */ isChosen, to = "") => html`
    <a href=${address(`sessions/${name}`, { tab: to })} aria-current=${isChosen ? "page" : null}>${text}</a>`;
  return [
    heading(title, null, session && actions(me, session)),
    loaded(found, (session) => {
      const activity = html`
        <nav class="tabs" aria-label="Views">
          ${tab("Timeline", !isTalk)}${may(me).readCaptures && tab("Conversation", isTalk, "conversation")}
          ${isTalk && html`<button id="har" onClick=${() => askHar(name)}>${icon("download")}HAR</button>`}
        </nav>
        ${
          isTalk
            ? h(Conversation, { session: name })
            : h(DecisionList, { params, status, session: name, since: session.created_at, events })
        }
        ${
          !isTalk &&
          events?.length === EVENTS &&
          html`<div class="pager">
            <span>The timeline has only the latest ${EVENTS} events.</span>
            <a href=${address("events", { session: name })}>All its events</a>
          </div>`
        }`;
      return html`
        ${session.state === "active" && h(Obstacles, { me, session })}
        ${tiles(session)}
        <div class="columns">
          ${card("activity", null, null, activity)}
          <div class="stack">
            ${card("details", "Details", null, details(session))}
            ${h(SpendByModel, { id: name })}
            ${h(Grants, { me, session })}
          </div>
        </div>`;
    }),
  ];
}

/**
 * @param {Identity} me
 * @param {Session} session
 */
function actions(me, session) {
  const cannot = !may(me).manage;
  const end = () =>
    ask({
      title: "End this session?",
      action: "End the session",
      isDestructive: true,
      body: html`
        <code class="block">${session.id}</code>
        <p>Its open requests are cut, and its token stops working. This cannot be undone.</p>`,
      submit: () => change("DELETE", `sessions/${session.id}`),
    });
  return html`
    <button id="raise" disabled=${cannot || session.state !== "active"} onClick=${() => askSessionBudget(session)}>Change budget</button>
    <button id="end" class="bad" disabled=${cannot || session.state === "ended"} onClick=${end}>End session</button>`;
}

/** @param {string} id */
function askHar(id) {
  ask({
    title: "Download the capture",
    action: "Download",
    body: html`<p>The HAR file has the requests and responses as the sandbox saw them, with their bodies.</p>`,
    submit: async () => download(`${id}.har`, await (await send(`sessions/${id}/har`)).blob()),
  });
}

/**
 * What keeps the session from working now.
 * @param {{me: Identity, session: Session}} props
 */
function Obstacles({ me, session }) {
  const { id, pool: name, budget_usd, usage } = session;
  const pool = useLoad(async () => name && read("pools/{}", { name }), [name]).data;
  const pending = useLoad(() => read("approvals", { session: id, state: "pending" }), []).data
    ?.approvals;
  return [
    pool && poolBanner(me, pool),
    budget_usd !== null &&
      shareOf(usage.cost_usd, budget_usd) >= 0.99 &&
      banner(
        "spent",
        "bad",
        `It has spent ${dollars(usage.cost_usd)} of its ${dollars(budget_usd)}.`,
      ),
    pending?.[0] &&
      banner(
        "asking",
        "warn",
        html`<b>It waits for ${counted(pending.length, "approval")}.</b> ${pending[0].summary}`,
        html`<a class="button" href=${address("approvals", { session: id })}>Review</a>`,
      ),
  ];
}

/** @param {Session} session */
function tiles(session) {
  const { usage, held_usd } = session;
  const held = Number(held_usd) > 0 && `${dollars(held_usd)} is held for calls that are running`;
  return html`
    <div class="tiles">
      <div class="tile" id="spend"><span>Spend</span>${sessionMeter(session)}<small>${held}</small></div>
      ${tile("requests", "Requests", count(usage.requests), `${count(usage.refused)} refused`)}
      ${tile("tokens", "Tokens", short(tokenSum(usage.tokens)), tokenKinds(usage.tokens))}
      ${tile("traffic", "Traffic", bytes(usage.bytes_sent + usage.bytes_received), `${bytes(usage.bytes_sent)} sent`)}
    </div>`;
}

/** @param {Session} session */
const details = (session) =>
  facts({
    Profile: html`<a href=${address("sessions", { profile: session.profile })}>${session.profile}</a>`,
    Pool: poolLink(session.pool),
    Addresses: session.source.join(", "),
    Labels: chips(session.labels),
    Variables: chips(session.vars),
    Services: session.services?.join(", "),
    Started: moment(session.created_at),
    "Last active": relative(session.last_active),
    Expires: session.expires_at && `${relative(session.expires_at)}, if it stays idle`,
  });

/** @param {{id: string}} props */
function SpendByModel({ id }) {
  const report = useLoad(
    () => read("usage/report", { session: id, by: "model", top: 20 }),
    [],
    2 * OFTEN,
  );
  const body = loaded(report, ({ rows }) =>
    table(rows, (it) => `${it.keys[0]}`, "It has made no model call.", [
      ["Model", "name", (it) => it.keys[0]],
      ["Calls", "number", (it) => count(it.calls)],
      ["Cost", "number", (it) => cost(it.cost_usd, it.tokens)],
    ]),
  );
  const more = html`<a href=${address("spend", { session: id, period: "90" })}>By day</a>`;
  return card("models", "Spend by model", more, body);
}
