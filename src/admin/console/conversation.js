// A session's captured model calls, turn by turn.

/** @import {Part, Reads, Turn} from "./types" */
import { useRef, useState } from "preact/hooks";
import { read } from "./api.js";
import { cost, counted, dollars, joined, moment, tokenKinds } from "./format.js";
import { NEVER, useLoad } from "./load.js";
import { badge, loaded, note } from "./parts.js";
import { here } from "./route.js";
import { html, preformatted } from "./view.js";

const PAGE = 20;
/** A longer part starts folded. */
const UNFOLDED_LENGTH = 1500;
/** @type {Record<string, string>} */
const KINDS = { thinking: "thinking", tool_call: "calls", tool_result: "result", other: "other" };

/** @param {{session: string}} props */
export function Conversation({ session }) {
  const [asked, setAsked] = useState(0);
  const pages = useRef(/** @type {Reads["sessions/{}/conversation"][]} */ ([])).current;
  const load = async () => {
    // A page with no next one may have grown, and is read again.
    const place = pages.filter((page) => page.next !== null).length;
    const query = { name: session, after: pages[place - 1]?.next, limit: PAGE };
    pages[place] = await read("sessions/{}/conversation", query);
    return pages.flatMap((page) => page.turns);
  };
  // Each reading is recorded as an event, so only the user asks for one.
  const turns = useLoad(load, [asked], NEVER);
  const spent = turns.data?.reduce((sum, turn) => sum + Number(turn.cost_usd), 0);
  const setting = html`<code>capture = true</code>`;
  return html`
    ${loaded(turns, (all) =>
      all.length > 0
        ? html`<ol class="turns">${all.map(drawTurn)}</ol>`
        : note("No model call was captured. Set ", setting, " in the profile or the session."),
    )}
    <div class="pager">
      <span>${turns.data?.[0] && `${counted(turns.data.length, "turn")} for ${dollars(spent ?? 0)}`}</span>
      <button id="later" disabled=${turns.isBusy} onClick=${() => setAsked(asked + 1)}>
        ${pages.at(-1)?.next ? "Later turns" : "Check for new turns"}
      </button>
    </div>`;
}

/**
 * @param {Turn} turn
 * @param {number} place
 */
function drawTurn(
  { request_id, time, model, status, tokens, cost_usd, truncated, input, output },
  place,
) {
  return html`
    <li key=${request_id}>
      <header>
        <a href=${here({ request: request_id })}>Turn ${place + 1}</a>
        <small>${joined(moment(time), model, tokens && tokenKinds(tokens))}</small>
        ${Number(status) >= 400 && badge(`status ${status}`, "bad")}
        ${truncated && badge("truncated", "warn")}
        <b>${cost_usd && cost(cost_usd, tokens)}</b>
      </header>
      ${[...input, ...output].map(drawPart)}
    </li>`;
}

/** @param {Part} part */
function drawPart({ role, kind, name, text }) {
  const isOpen = text.length <= UNFOLDED_LENGTH && kind !== "thinking" && role !== "system";
  return html`
    <details class="part ${role === "assistant" ? "reply" : ""}" open=${isOpen}>
      <summary><b>${role}</b> ${KINDS[kind]} ${name}<small>${text.slice(0, 200).replace(/\s+/g, " ")}</small></summary>
      ${preformatted(text, kind.startsWith("tool") ? "" : "prose")}
    </details>`;
}
