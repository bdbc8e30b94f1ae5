// The navigation, and the page that the address names.

/** @import {View} from "preact" */
/** @import {IconName} from "./icons.js" */
/** @import {Identity, PageProps} from "./types" */
import { h } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { isOfRuns, read, signOut } from "./api.js";
import { actorName, joined } from "./format.js";
import { HealthBanners, healthLights, isDown, useHealth } from "./health.js";
import { icon } from "./icons.js";
import { useLoad } from "./load.js";
import { ApprovalPage, ApprovalsPage } from "./pages/approvals.js";
import { EventsPage } from "./pages/events.js";
import { OverviewPage } from "./pages/overview.js";
import { PoolPage, PoolsPage } from "./pages/pools.js";
import { RequestsPage } from "./pages/requests.js";
import { SessionPage } from "./pages/session.js";
import { SessionsPage } from "./pages/sessions.js";
import { SpendPage } from "./pages/spend.js";
import { heading, sentence } from "./parts.js";
import { RequestPanel } from "./request.js";
import { address, useRoute } from "./route.js";
import { html } from "./view.js";

/** @typedef {(props: PageProps) => View} Page */

/**
 * Each section's name, its list, and the page of one item.
 * @type {[IconName, Page, Page?][]}
 */
const SECTIONS = [
  ["overview", OverviewPage],
  ["sessions", SessionsPage, SessionPage],
  ["requests", RequestsPage],
  ["approvals", ApprovalsPage, ApprovalPage],
  ["spend", SpendPage],
  ["pools", PoolsPage, PoolPage],
  ["events", EventsPage],
];
const MAX_COUNTED = 99;

const NotFound = () => heading("There is no such page", html`<a href="#/">Go to the overview</a>`);

/** @param {KeyboardEvent} event */
function focusSearch(event) {
  const isTyping = /** @type {Element} */ (event.target).closest("input, select, dialog");
  const field = document.querySelector("input[type=search]");
  if (event.key !== "/" || isTyping || !(field instanceof HTMLElement)) return;
  event.preventDefault();
  field.focus();
}

const focusHeading = () => document.querySelector("h1")?.focus({ preventScroll: true });

/** @param {{me: Identity}} props */
export function Shell({ me }) {
  const { path, page, name, params } = useRoute();
  const health = useHealth(me);
  const pending = useLoad(
    () => read("approvals", { state: "pending", limit: MAX_COUNTED + 1 }),
    [],
  );
  const waiting = pending.data?.approvals.length ?? 0;
  const current = SECTIONS.find(([section]) => section === (page || "overview"));

  const lastPath = useRef(path);
  useLayoutEffect(() => addEventListener("keydown", focusSearch), []);
  useLayoutEffect(() => scrollTo(0, 0), [path, params.page, params.before]);
  useLayoutEffect(() => {
    document.title = `${waiting ? `(${waiting}) ` : ""}${joined(name, sentence(current?.[0] ?? ""), "Postern")}`;
    if (lastPath.current !== path) focusHeading();
    lastPath.current = path;
  }, [path, waiting]);

  const links = SECTIONS.map(
    ([section]) => html`
      <a href=${address(section)} aria-current=${section === current?.[0] ? "page" : null}>
        ${icon(section)}<span>${sentence(section)}</span>
        ${section === "approvals" && waiting > 0 && html`<b id="waiting">${waiting > MAX_COUNTED ? `${MAX_COUNTED}+` : waiting}</b>`}
      </a>`,
  );
  const status = health.data ?? undefined;
  const role = isOfRuns(me) ? "your runs" : joined(me.role, me.pool && `pool ${me.pool}`);
  return html`
    <div id="console">
      <button id="skip" onClick=${focusHeading}>Skip to the page</button>
      <aside>
        <a class="brand" href="#/">
          <img src="console/icon.svg" alt="" width="26" height="26" />Postern<small>${status?.version}</small>
        </a>
        <nav aria-label="Sections">${links}</nav>
        ${healthLights(health)}
        <div id="identity">
          <div><b>${actorName(me.actor)}</b><small>${role}</small></div>
          <button id="sign-out" onClick=${signOut}>Sign out</button>
        </div>
      </aside>
      <main>
        ${h(HealthBanners, { me, health })}
        <div id="page" class=${isDown(health) ? "stale" : ""}>
          ${h(current?.[name ? 2 : 1] ?? NotFound, { key: path, me, status, name, params })}
        </div>
        ${params.request && h(RequestPanel, { key: params.request, me, id: params.request })}
      </main>
    </div>`;
}
