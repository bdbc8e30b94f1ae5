// Requests that wait for a person, and what was decided before.

/** @import {Approval, Identity, PageProps} from "../types" */
/** @import {Tone} from "../parts.js" */
import { h } from "preact";
import { useState } from "preact/hooks";
import { change, may, read } from "../api.js";
import { parseBudget } from "../budgets.js";
import { ask, textField } from "../dialog.js";
import { fixedFilters } from "../filters.js";
import { actorName, bytes, dollars, joined, moment, permission, relative } from "../format.js";
import { useLoad } from "../load.js";
import {
  badge,
  card,
  chips,
  facts,
  heading,
  loaded,
  note,
  olderPager,
  poolLink,
  sessionLink,
  table,
  withCode,
} from "../parts.js";
import { address } from "../route.js";
import { html } from "../view.js";

const PAGE = 50;
const ACTIONS = { once: "Allow once", session: "Allow for the session", deny: "Deny" };
/** @type {Record<string, Tone>} */
const TONES = { pending: "warn", approved: "good", used: "good", granted: "good", denied: "bad" };
/** A card that has just appeared or moved under the pointer takes no click for this long. */
const SETTLE_MS = 600;

/** @param {PageProps} props */
export function ApprovalsPage({ me, params }) {
  const { session, before } = params;
  const pending = useLoad(
    () => read("approvals", { session, state: "pending", limit: PAGE }),
    [session],
  );
  const query = { session, newest_first: true, after: before, limit: PAGE };
  const past = useLoad(() => read("approvals", query), [session, before]);
  const waiting = loaded(pending, ({ approvals, next }) => [
    approvals.map((approval, place) => h(ApprovalCard, { key: approval.id, me, approval, place })),
    approvals.length === 0 && card("none", null, null, note("Nothing is waiting for a decision.")),
    next !== null && note(`These are the oldest ${PAGE}. More appear as they are decided.`),
  ]);
  const history = loaded(past, ({ approvals, next }) => [
    table(
      approvals.filter((it) => it.state !== "pending"),
      (it) => it.id,
      next === null ? "No decisions." : `The ${PAGE} approvals on this page are all waiting.`,
      [
        [
          "Request",
          "",
          (it) => html`<a class="name" href=${address(`approvals/${it.id}`)}>${it.summary}</a>`,
        ],
        ["Session", "wide", (it) => sessionLink(it.session)],
        ["Outcome", "tight", (it) => badge(it.state, TONES[it.state])],
        ["By", "wide tight", (it) => it.decided_by && actorName(it.decided_by)],
        ["When", "number wide faint", (it) => relative(it.decided_at ?? it.opened_at)],
      ],
    ),
    olderPager(before, next),
  ]);
  return [
    heading(
      "Approvals",
      "Requests that a profile holds until a person decides.",
      fixedFilters(params, "session"),
    ),
    html`<div id="pending">${waiting}</div>`,
    card("decided", "Decided", null, history),
  ];
}

/** @param {PageProps} props */
export function ApprovalPage({ me, name }) {
  const found = useLoad(() => read("approvals/{}", { name }), []);
  return [
    heading("Approval", name),
    loaded(found, (approval) => h(ApprovalCard, { me, approval, place: 0 })),
  ];
}

/** @param {{me: Identity, approval: Approval, place: number}} props */
function ApprovalCard({ me, approval, place }) {
  const { id, kind, summary, state, decisions, decided_by, decided_at } = approval;
  const [problem, setProblem] = useState("");
  const [position, setPosition] = useState({ place, movedAt: Date.now() });
  if (position.place !== place) setPosition({ place, movedAt: Date.now() });
  const decide = (/** @type {keyof ACTIONS} */ decision) => {
    if (Date.now() - position.movedAt < SETTLE_MS) return;
    if (kind === "budget" && decision !== "deny") return askBudget(approval, decision);
    change("POST", `approvals/${id}`, { decision }).catch((error) => setProblem(error.message));
  };
  const buttons = decisions.map(
    (decision, n) => html`
      <button data-decision=${decision} class=${decision === "deny" ? "bad" : n === 0 ? "primary" : ""}
        disabled=${!may(me).approve} onClick=${() => decide(decision)}>
        ${kind === "budget" && decision !== "deny" ? "Raise the budget…" : ACTIONS[decision]}
      </button>`,
  );
  return html`
    <article class="card approval" data-id=${id}>
      <header>
        <h2><a class="name" href=${address(`approvals/${id}`)}>${summary}</a></h2>
        ${badge(state, TONES[state])}
      </header>
      ${details(approval)}
      <footer>
        ${state === "pending" && buttons}
        <small role="alert" class=${problem && "bad"}>
          ${withCode(problem)}
          ${decided_by && decided_at && `Decided by ${actorName(decided_by)} at ${moment(decided_at)}`}
          ${state === "pending" && !may(me).approve && "Deciding needs the role approver or admin."}
        </small>
      </footer>
    </article>`;
}

/** @param {Approval} approval */
function details({ session, profile, pool, labels, request, budget, grants, opened_at }) {
  const { method, host, port, path, query_bytes, body_bytes } = request;
  const code = (/** @type {string} */ text) => html`<code>${text}</code> `;
  const commit = (/** @type {string | null} */ id) =>
    id && (/^0+$/.test(id) ? "none" : id.slice(0, 12));
  return facts({
    Session: html`${sessionLink(session)} <span class="faint">${profile}</span>`,
    Pool: poolLink(pool),
    Labels: chips(labels),
    Request: code(`${method ?? "tunnel"} ${host}:${port}${path ?? ""}`),
    Operation: request.operation,
    Repository: request.repo,
    Refs: request.refs.map((it) =>
      code(joined(it.name, it.new && `${commit(it.old)} → ${commit(it.new)}`)),
    ),
    Mutations: request.mutations.map(code),
    "MCP tools": request.mcp_tools.map(code),
    Model: request.model,
    Budget: budget && `${dollars(budget.spent_usd)} spent of ${dollars(budget.budget_usd)}`,
    "Not shown": joined(
      query_bytes && `a query of ${bytes(query_bytes)}`,
      body_bytes === null ? method && "the body" : body_bytes && `a body of ${bytes(body_bytes)}`,
    ),
    "For the session": grants.map((it) => code(permission(it))),
    Asked: relative(opened_at),
  });
}

/**
 * @param {Approval} approval
 * @param {string} decision
 */
function askBudget({ id, session, budget }, decision) {
  const spent = budget?.spent_usd ?? "0";
  const most =
    budget?.max_budget_usd && ` Its profile allows up to ${dollars(budget.max_budget_usd)}.`;
  ask({
    title: "Raise the budget",
    action: "Approve",
    body: html`
      <p><b class="name">${session}</b> has spent ${dollars(spent)}.${most}</p>
      ${textField("amount", "New budget in dollars", budget?.budget_usd)}`,
    submit: async ({ amount }, isConfirmed) =>
      change("POST", `approvals/${id}`, {
        decision,
        budget_usd: parseBudget(amount, spent, isConfirmed),
      }),
  });
}
