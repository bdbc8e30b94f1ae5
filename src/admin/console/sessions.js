// The list of sessions, and what can be done to the chosen one.

/** @import {Session, Usage} from "./api.js" */
import { call } from "./api.js";
import { watchDecisions } from "./decisions.js";
import { ago, byId, bytes, control, count, definitions, make, meter, show } from "./page.js";

/**
 * Calls whose model has no price are entered at nothing, which is not what they cost.
 * @param {Usage} usage
 */
const isUnpriced = (usage) => !Number(usage.cost_usd) && Object.values(usage.tokens).some(Boolean);
/** @param {Usage} usage */
const spend = (usage) => (isUnpriced(usage) ? "unpriced" : `$${usage.cost_usd}`);

/** The server sorts and searches, so the page costs the same however many sessions there are. */
const ROWS = 50;

/** @type {string | null} */
let chosenId = null;
/** @type {Session | null} */
let chosen = null;
let latestRequest = 0;

/** @param {() => void} refresh */
export function setUpSessions(refresh) {
  /** @param {string | null} id */
  const choose = (id) => {
    chosenId = id;
    chosen = null;
    byId("chosen").hidden = true;
    show("decisions-title", id ?? "Decisions");
    watchDecisions(id);
    refresh();
  };
  byId("sessions").onclick = ({ target }) => {
    const id = target instanceof Element && target.closest("tr")?.dataset.id;
    if (id) choose(id);
  };
  byId("unchoose").onclick = () => choose(null);
  byId("only-refused").onchange = () => watchDecisions(chosenId);
  for (const id of ["search", "state", "order"]) byId(id).oninput = refresh;
  byId("raise").onclick = () => chosen && askForBudget(chosen, refresh);
  byId("end").onclick = () => chosen && askToEnd(chosen, refresh);
  choose(null);
}

/** @param {boolean} readOnly */
export async function loadSessions(readOnly) {
  const request = ++latestRequest;
  const query = new URLSearchParams({ limit: `${ROWS}` });
  for (const name of ["state", "order"]) query.set(name, control(name).value);
  const search = control("search").value.trim();
  if (search) query.set(search.includes("=") ? "label" : "search", search);
  /** @type {[{sessions: Session[]}, Session | null]} */
  const [{ sessions }, current] = await Promise.all([
    call(`sessions?${query}`),
    chosenId && call(`sessions/${chosenId}`),
  ]);
  if (request !== latestRequest || (current?.id ?? null) !== chosenId) return;

  show("sessions", ...sessions.map(row));
  const more = sessions.length === ROWS && `The first ${ROWS}. Search to find others.`;
  show("sessions-note", sessions.length === 0 ? "No session matches." : more);
  chosen = current;
  if (chosen) drawChosen(chosen, readOnly);
}

/** @param {Session} session */
const labels = (session) => Object.entries(session.labels).map((pair) => pair.join("="));

/** @param {Session} session */
function row(session) {
  const { id, usage } = session;
  return make(
    "tr",
    { "data-id": id, "aria-current": id === chosenId && "true" },
    make(
      "td",
      {},
      make("button", { class: "plain line", type: "button" }, id),
      make("small", { class: "line" }, [session.profile, ...labels(session)].join(" · ")),
    ),
    meter(usage.cost_usd, session.budget_usd, isUnpriced(usage)),
    make("td", { class: "number" }, count(usage.requests)),
    make("td", { class: `number ${usage.refused ? "bad" : "faint"}` }, count(usage.refused)),
    make("td", { class: "number faint" }, ago(session.last_active)),
  );
}

/**
 * @param {Session} session
 * @param {boolean} readOnly
 */
function drawChosen(session, readOnly) {
  const { usage, budget_usd: budget } = session;
  const facts = {
    State: [session.state, session.profile, session.pool].filter(Boolean).join(" · "),
    Source: session.source.join(", "),
    Labels: labels(session).join(", "),
    Spend: `${spend(usage)}${budget === null ? "" : ` of $${budget}`}`,
    Traffic: `${bytes(usage.bytes_sent)} sent, ${bytes(usage.bytes_received)} received`,
  };
  show("chosen-facts", ...definitions(facts));
  show("raise", budget === null ? "Set a budget" : "Raise budget");
  control("raise").disabled = readOnly || session.state !== "active";
  control("end").disabled = readOnly || session.state === "ended";
  byId("chosen").hidden = false;
}

/**
 * @param {Session} session
 * @param {() => void} done
 */
function askForBudget({ id, usage, budget_usd }, done) {
  const text = `Its spend is ${spend(usage)}. Give its whole new budget, in dollars.`;
  ask(`Budget of ${id}`, text, "Save", budget_usd ?? "", async () => {
    await call(`sessions/${id}`, "PATCH", { budget_usd: control("amount").value.trim() });
    done();
  });
}

/**
 * @param {Session} session
 * @param {() => void} done
 */
function askToEnd({ id }, done) {
  const text = "Its connections close at once, and its id can never be used again.";
  ask(`End ${id}?`, text, "End session", null, async () => {
    await call(`sessions/${id}`, "DELETE");
    done();
  });
}

/**
 * @param {string} title
 * @param {string} text
 * @param {string} verb
 * @param {string | null} amount What the field starts with, if there is to be one.
 * @param {() => Promise<void>} act
 */
function ask(title, text, verb, amount, act) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("ask"));
  show("ask-title", title);
  show("ask-text", text);
  show("ask-confirm", verb);
  show("ask-error");
  const absent = amount === null;
  Object.assign(control("amount"), { value: amount, hidden: absent, disabled: absent });
  byId("ask-cancel").onclick = () => dialog.close();
  byId("ask-form").onsubmit = (event) => {
    event.preventDefault();
    act().then(
      () => dialog.close(),
      (error) => show("ask-error", error.message),
    );
  };
  dialog.showModal();
  control("amount").select();
}
