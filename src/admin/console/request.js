// One request: why it was decided so, what would change that, and where its time went.

/** @import {Decision, Identity, Line} from "./types" */
import { h } from "preact";
import { useMemo, useState } from "preact/hooks";
import { may, read } from "./api.js";
import { askSessionBudget } from "./budgets.js";
import { chosen, outcome } from "./decisions.js";
import { closeDialog, Modal } from "./dialog.js";
import { Feed } from "./feed.js";
import { bytes, cost, duration, moment, permission, target, tokenKinds } from "./format.js";
import { askGrant } from "./grants.js";
import { icon } from "./icons.js";
import { SELDOM, useLoad } from "./load.js";
import { copyButton, facts, loaded, note, poolLink, sessionLink, withCode } from "./parts.js";
import { address, here } from "./route.js";
import { html, preformatted } from "./view.js";

/** @param {{me: Identity, id: string}} props */
export function RequestPanel({ me, id }) {
  const feed = useMemo(() => new Feed({ request_id: id }, undefined, undefined), [id]);
  // Asking the feed for more has it search further back.
  const [wanted, setWanted] = useState(1);
  const find = async () => {
    const { decision } = chosen;
    if (decision?.line.request_id === id) return { decision, isSearching: false, hasOlder: false };
    const { rows, isSearching, hasOlder } = await feed.advance(wanted, false);
    return { decision: rows.at(0), isSearching: isSearching && rows.length === 0, hasOlder };
  };
  const found = useLoad(find, [id, wanted], ({ isSearching }) => (isSearching ? 0 : SELDOM));
  const body = html`
    <header>
      <h2>Request</h2>
      <button class="quiet" aria-label="Close" onClick=${closeDialog}>${icon("close")}</button>
    </header>
    ${loaded(found, ({ decision, isSearching, hasOlder }) => {
      if (decision) return h(Details, { me, decision });
      if (isSearching) return note("Searching…");
      if (!hasOlder) return note("It was not found in this node's audit log.");
      return html`
        ${note("It is not among this node's latest requests.")}
        <button onClick=${() => setWanted(wanted + 1)}>Look further back</button>`;
    })}`;
  const onClose = () => location.replace(here({ request: "" }));
  return h(Modal, { id: "request", label: "Request", onClose, body });
}

/** @param {{me: Identity, decision: Decision}} props */
function Details({ me, decision }) {
  const { line } = decision;
  const { verb, place } = target(line);
  const identifier = (/** @type {string | undefined} */ id) =>
    id && html`<code>${id}</code>${copyButton(id)}`;
  return html`
    <p class="target">${outcome(line)} <b>${verb}</b> ${place}</p>
    ${line.message && h(Refusal, { me, decision })}
    ${facts({
      Time: moment(line.time),
      "Request id": identifier(line.request_id),
      Session: sessionLink(line.session),
      Profile: line.profile,
      Pool: poolLink(line.pool),
      From: `${line.source}, by ${line.via}`,
      Rule: line.rule
        ? html`<code>${line.rule}</code>`
        : line.code === "not_allowed" && "None allows it",
      Service: [line.service, line.operation].filter(Boolean).join("."),
      Approval:
        line.approval &&
        html`<a href=${address(`approvals/${line.approval}`)}>${line.approval}</a>`,
      Status: line.status,
      Interrupted: line.error,
      Repeated: line.count && `${line.count} times`,
      Model: line.model,
      Tokens: line.tokens && tokenKinds(line.tokens),
      Cost:
        line.cost_usd &&
        `${cost(line.cost_usd, line.tokens)}${line.estimated ? ", estimated" : ""}`,
      Traffic: `${bytes(line.bytes_sent)} sent, ${bytes(line.bytes_received)} received`,
      "Upstream address": line.upstream_addr,
      "Upstream's id": identifier(line.upstream_request_id),
    })}
    <h3>Timing</h3>
    ${timing(line)}
    <details>
      <summary>The audit line</summary>
      ${preformatted(JSON.stringify(line, null, 2), "block")}
    </details>`;
}

/** @param {{me: Identity, decision: Decision}} props */
function Refusal({ me, decision: { line, fix, grants } }) {
  const [isGranted, setGranted] = useState(false);
  const { session: id = "", code, message = "" } = line;
  const session = useLoad(async () => (id ? read("sessions/{}", { name: id }) : null), [id]).data;
  const cannot = !may(me).manage || session?.state !== "active";
  const grant = () => askGrant(id, grants, () => setGranted(true));
  return html`
    <section class="refusal">
      <h3>Reason <code>${code}</code></h3>
      <p>${withCode(message)}</p>
      ${fix && html`<h3>Fix</h3><p>${withCode(fix)}</p>`}
      ${
        grants.length > 0 &&
        html`
          <h3>For this session alone</h3>
          ${grants.map((it) => html`<code class="block">${permission(it)}</code>`)}
          ${
            isGranted
              ? html`<p class="good" role="status">Granted. The sandbox can try again.</p>`
              : html`<button id="grant" class="primary" disabled=${cannot} onClick=${grant}>Grant…</button>`
          }`
      }
      ${
        grants.length === 0 &&
        code === "not_allowed" &&
        html`<small>It cannot be granted to the session alone: the profile's <code>grantable</code> does not cover it.</small>`
      }
      ${
        code === "budget_exhausted" &&
        session &&
        html`<button disabled=${cannot} onClick=${() => askSessionBudget(session)}>Change the budget…</button>`
      }
      ${
        code === "pool_exhausted" &&
        html`<a class="button" href=${address(`pools/${line.pool}`)}>Open the pool ${line.pool}</a>`
      }
    </section>`;
}

/** @param {Line} line */
function timing(line) {
  const phases = {
    "Waiting for approval": line.approval_wait_ms,
    "Waiting for budget": line.budget_wait_ms,
    DNS: line.dns_ms,
    Connecting: line.connect_ms,
    TLS: line.tls_ms,
    "To the first byte": line.first_byte_ms,
    "In all": line.duration_ms,
  };
  const rows = Object.entries(phases).map(
    ([phase, ms]) =>
      ms !== undefined &&
      html`<span>${phase}</span>
        <progress value=${Math.min(1, ms / (line.duration_ms || 1))} aria-label=${phase} />
        <span class="number">${duration(ms)}</span>`,
  );
  return html`<div class="timing">${rows}</div>`;
}
