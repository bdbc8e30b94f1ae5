// Who did what, across the fleet.

/** @import {PageProps} from "../types" */
import { read } from "../api.js";
import { describe } from "../events.js";
import { fixedFilters, select } from "../filters.js";
import { actorName, moment } from "../format.js";
import { useLoad } from "../load.js";
import { card, heading, loaded, olderPager, poolLink, sessionLink, table } from "../parts.js";
import { html, preformatted } from "../view.js";

const PAGE = 50;
const TYPES = {
  "": "All events",
  "session.*": "Sessions",
  "session.host_refused": "Refused hosts",
  "grant.*,approval.*": "Grants and approvals",
  "budget.*,pool.*": "Budgets and pools",
  "policy.*": "Config",
  "token.*,admin.*,login.*": "Tokens and logins",
};

/** @param {PageProps} props */
export function EventsPage({ params }) {
  const { type, session, pool, before } = params;
  const query = { type, session, pool, before, recent: PAGE + 1, limit: PAGE + 1 };
  const list = loaded(
    useLoad(() => read("events", query), Object.values(query)),
    ({ events }) => {
      const shown = events.toReversed().slice(0, PAGE);
      return [
        table(shown, (it) => it.id, "No events.", [
          ["Time", "tight faint", (it) => moment(it.time)],
          [
            "What happened",
            "",
            (it) => html`
            <details>
              <summary class="name">${describe(it)}</summary>
              ${preformatted(JSON.stringify(it, null, 2), "block")}
            </details>
            <small class="name">${it.type} ${sessionLink(it.session) ?? poolLink(it.pool)}</small>`,
          ],
          ["By", "number wide", (it) => actorName(it.actor)],
        ]),
        olderPager(before, events.length > PAGE && shown[PAGE - 1].id),
      ];
    },
  );
  const filters = [
    fixedFilters(params, "session", "pool"),
    select("type", "Type", type ?? "", TYPES),
  ];
  return [
    heading("Events", "What was done to sessions, budgets and the config, and by whom.", filters),
    card("events", null, null, list),
  ];
}
