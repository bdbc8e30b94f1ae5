// Signing in, and keeping the page fresh.

import { call, token, Unauthorized } from "./api.js";
import { drawCharts } from "./chart.js";
import { drawPools, drawRefused, drawStatus } from "./overview.js";
import { byId, control, show } from "./page.js";
import { loadSessions, setUpSessions } from "./sessions.js";

const REFRESH_MS = 2000;

let readOnly = true;
/** A token that is held to a pool gets no figures of the whole node. */
let seesNode = false;

function signOut() {
  token.forget();
  location.reload();
}

/**
 * Each part is drawn as it comes, so an outage of the store leaves the others live.
 * @param {Promise<void>[]} parts
 */
async function report(...parts) {
  const failed = (await Promise.allSettled(parts)).find((part) => part.status === "rejected");
  if (failed?.reason instanceof Unauthorized) return signOut();
  byId("trouble").hidden = !failed;
  show("trouble", failed && `Some of this page is out of date: ${failed.reason.message}`);
}

const loadNode = () => [
  call("status").then(drawStatus),
  call("history").then(({ samples }) => drawCharts(samples)),
];

async function keepFresh() {
  if (!document.hidden) {
    await report(
      ...(seesNode ? loadNode() : []),
      call("refused").then(({ hosts }) => drawRefused(hosts)),
      call("pools").then(({ pools }) => drawPools(pools)),
      loadSessions(readOnly),
    );
  }
  setTimeout(keepFresh, REFRESH_MS);
}

async function enter() {
  try {
    const caller = await call("whoami");
    readOnly = caller.read_only;
    seesNode = !caller.pool;
    if (!seesNode) show("version", `pool ${caller.pool}`, readOnly && " · read-only");
  } catch (error) {
    token.forget();
    show("sign-in-error", error instanceof Error && error.message);
    return;
  }
  if (!seesNode) for (const card of document.querySelectorAll("#now, .chart")) card.remove();
  byId("sign-in").hidden = true;
  byId("console").hidden = false;
  setUpSessions(() => report(loadSessions(readOnly)));
  keepFresh();
}

byId("sign-out").onclick = signOut;
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  token.set(control("token").value.trim());
  control("token").value = "";
  enter();
};
if (token.get()) await enter();
byId("sign-in").hidden = !byId("console").hidden;
control("token").focus();
