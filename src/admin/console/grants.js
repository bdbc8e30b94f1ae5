// A session's grants.

/** @import {Identity, Permission, Session} from "./types" */
import { change, may, read } from "./api.js";
import { ask, choiceField, textField } from "./dialog.js";
import { actorName, counted, joined, permission, relative } from "./format.js";
import { useLoad } from "./load.js";
import { card, loaded, note } from "./parts.js";
import { html } from "./view.js";

const KINDS = {
  allow: "A host or a rule",
  service: "A service or an operation",
  repo: "A repository",
  push: "A branch to push to",
};
const LIFETIMES = {
  "": "As long as the session",
  "15m": "15 minutes",
  "1h": "An hour",
  "8h": "8 hours",
};

/**
 * @param {string} session
 * @param {Permission[]} [proposed] Without them, it asks what to grant.
 * @param {() => void} [onGranted]
 */
export function askGrant(session, proposed, onGranted) {
  ask({
    title: "Grant to this session",
    action: "Grant",
    body: html`
      <p>Only <b class="name">${session}</b> gets this. The config stays as it is.</p>
      ${
        proposed?.map((it) => html`<code class="block">${permission(it)}</code>`) ?? [
          choiceField("kind", "Kind", KINDS),
          textField("text", "What to allow, as the config would name it"),
        ]
      }
      ${choiceField("lifetime", "For", LIFETIMES)}`,
    async submit({ kind, text, lifetime }) {
      for (const grant of proposed ?? [{ [kind]: text }]) {
        const body = { ...grant, expires_in: lifetime || null };
        await change("POST", `sessions/${session}/grants`, body);
      }
      onGranted?.();
    },
  });
}

/** @param {{me: Identity, session: Session}} props */
export function Grants({ me, session: { id, state } }) {
  const grants = useLoad(() => read("sessions/{}/grants", { name: id }), [id]);
  const cannot = !may(me).manage || state !== "active";
  const revoke = (/** @type {{id: string}} */ grant) =>
    ask({
      title: "Revoke this grant?",
      action: "Revoke",
      isDestructive: true,
      body: html`<code class="block">${permission(grant)}</code><p>Open requests that need it are cut.</p>`,
      submit: () => change("DELETE", `sessions/${id}/grants/${grant.id}`),
    });
  return card(
    "grants",
    "Grants",
    html`<button id="add-grant" disabled=${cannot} onClick=${() => askGrant(id)}>Add</button>`,
    loaded(grants, ({ grants }) => {
      if (grants.length === 0) return note("It has only what its profile allows.");
      const rows = grants.map((grant) => {
        const { created_by, expires_at, uses_left } = grant;
        const terms = joined(
          `by ${actorName(created_by)}`,
          expires_at && `expires ${relative(expires_at)}`,
          uses_left !== null && `${counted(uses_left, "use")} left`,
        );
        return html`
          <li key=${grant.id}>
            <div><code>${permission(grant)}</code><small>${terms}</small></div>
            <button disabled=${cannot} onClick=${() => revoke(grant)}>Revoke</button>
          </li>`;
      });
      return html`<ul class="items">${rows}</ul>`;
    }),
  );
}
