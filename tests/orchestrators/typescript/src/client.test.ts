// The installed package against a real server. test_programs.py starts both.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { beforeEach, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { EventGap, Postern, Unreachable, verifyWebhook, WebhookError } from "postern-client";

const given = JSON.parse(process.env.GIVEN ?? "");
const admin = new Postern();
let warnings = "";
const client = new Postern({ url: given.relay, warn: (message) => (warnings += message) });

/** See `Relay` in support.py. */
async function setFault(fault: "" | "down" | "silent" | "lose_response") {
  await fetch(given.control, { method: "PUT", body: fault });
}

async function eventually(probe: () => boolean | Promise<boolean>) {
  for (const deadline = Date.now() + 60_000; !(await probe()); await sleep(20)) {
    assert(Date.now() < deadline, "the condition never came true");
  }
}

const sent = (text: string) =>
  eventually(async () => (await (await fetch(given.control)).text()).includes(text));
const stateOf = async (id: string) => (await admin.getSession(id)).state;

async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}

beforeEach(() => {
  warnings = "";
  return setFault("");
});

test("the package is of this version and has every call", async () => {
  const { version } = JSON.parse(readFileSync("node_modules/postern-client/package.json", "utf8"));
  assert.equal(version, (await admin.getStatus()).version);
  for (const operation of given.operations) assert(operation in admin, operation);
});

test("a session outlives its idle timeout and ends with its block", async () => {
  const id = randomUUID();
  {
    await using session = await client.session({ profile: "default", id, idle_timeout: "2s" });
    const idle = await admin.createSession({ profile: "default", idle_timeout: "3s" });
    await eventually(async () => (await stateOf(idle.id)) === "expired");
    assert.equal(await stateOf(id), "active");
    assert(session.env.HTTPS_PROXY.includes(session.token));
  }
  assert.equal(await stateOf(id), "ended");
});

test("a session is ended through an outage when its block fails", async () => {
  const id = randomUUID();
  const job = assert.rejects(async () => {
    await using _ = await client.session({ profile: "default", id });
    await setFault("down");
    throw new RangeError();
  }, RangeError);
  await eventually(() => warnings.includes("ending session"));
  await setFault("");
  await job;
  assert.equal(await stateOf(id), "ended");
});

test("keepalives go on after a failure and stop once the session is over", async () => {
  await using session = await client.session({ profile: "default", idle_timeout: "3s" });
  await sent("/keepalive");
  await setFault("lose_response");
  await eventually(() => warnings.includes("no response"));
  await admin.endSession(session.id);
  await eventually(() => warnings.includes("has ended"));
  assert.equal((await session.end()).state, "ended");
});

test("a forgotten session does not keep the process running", () => {
  const program = `import { Postern } from "postern-client";
    await new Postern().session({ profile: "default" });`;
  const options = { input: program, timeout: 60_000 };
  assert.equal(spawnSync(process.execPath, ["--input-type=module"], options).status, 0);
});

test("a session whose creation was not heard of is ended, unless it may be another's", async () => {
  const id = randomUUID();
  await setFault("lose_response");
  await assert.rejects(client.session({ profile: "default", labels: { id } }), Unreachable);
  const { sessions } = await admin.listSessions({ label: [`id=${id}`] });
  assert.deepEqual(
    sessions.map((it) => it.state),
    ["ended"],
  );

  await admin.createSession({ profile: "default", id });
  const other = { profile: "default", id, budget_usd: "1" };
  await assert.rejects(client.session(other), { status: 409 });
  await setFault("lose_response");
  await assert.rejects(client.session(other), Unreachable);
  assert.equal(await stateOf(id), "active");
});

test("fields go to the query and the body, and a misspelt one is not dropped", async () => {
  await using session = await client.session({ profile: "default", way: "gateway" });
  assert(session.env.ANTHROPIC_BASE_URL);
  const grant = await client.createGrant(session.id, { allow: "a.example.com", uses: 2 });
  await client.revokeGrant(session.id, grant.id);
  assert.deepEqual((await client.listGrants(session.id)).grants, []);
  const filter = { profile: "default", lable: ["a=b"] };
  await assert.rejects(client.endSessions(filter), { status: 400, message: /lable/ });
});

test("following misses and repeats nothing across outages", async () => {
  const pool = randomUUID();
  const events = client.followEvents({ after: "latest", pool });
  const first = events.next();
  await sent("follow=true");
  await setFault("down");
  await admin.putPool(pool, { budget_usd: "1" });
  await setFault("");
  assert.equal((await first).value?.type, "pool.created");
  const nextBudget = async () => {
    const { value } = await events.next();
    return value?.type === "pool.changed" && value.data.new.budget_usd;
  };
  const second = nextBudget();
  await sent("follow=true");
  await admin.putPool(pool, { budget_usd: "2" });
  assert.equal(await second, "2.00");
  await setFault("down");
  await admin.putPool(pool, { budget_usd: "3" });
  await setFault("");
  assert.equal(await nextBudget(), "3.00");
  await events.return();
});

test("following tells of a gap, can be aborted, and gives up", async () => {
  await assert.rejects(client.followEvents({ after: 1e9 }).next(), EventGap);
  const quiet = { after: "latest" as const, type: ["token.*"] };
  const controller = new AbortController();
  const aborted = client.followEvents({ ...quiet, signal: controller.signal }).next();
  await sent("follow=true");
  controller.abort();
  await assert.rejects(aborted, { name: "AbortError" });

  await setFault("");
  const ends = assert.rejects(
    client.followEvents({ ...quiet, retryForMs: 300 }).next(),
    Unreachable,
  );
  await sent("follow=true");
  await setFault("down");
  await ends;
  await assert.rejects(client.followEvents().next(), Unreachable);
});

test("the ledger is exported in pages, and audit lines are read", async () => {
  const entries = await all(client.exportLedger({ pageSize: 2 }));
  assert.deepEqual(
    entries.map((it) => it.cost_usd),
    Array(5).fill(given.cost),
  );
  assert.deepEqual(await all(client.exportLedger({ after: entries[2].cursor })), entries.slice(3));
  const lines = await all(client.followAudit({ session: entries[0].session, recent: 5 }));
  assert.deepEqual(
    lines.map((it) => it.decision),
    Array(5).fill("allow"),
  );
});

test("money is exact", async () => {
  const budget_usd = "8999999999.999999999";
  assert.equal((await client.putPool(randomUUID(), { budget_usd })).budget_usd, budget_usd);
});

test("an error says what went wrong", async () => {
  const missing = { name: "ApiError", code: "not_found", message: "there is no pool nowhere" };
  await assert.rejects(client.getPool("nowhere"), missing);
  await assert.rejects(new Postern({ url: "http://other.test" }).listPools(), { status: 502 });
  await setFault("silent");
  await assert.rejects(client.listPools({ timeoutMs: 200 }), {
    name: "Unreachable",
    message: /timed out/,
  });
});

test("an id cannot name another path", async () => {
  await using session = await admin.session({ profile: "default" });
  for (const id of [`${session.id}?`, `${session.id}#`, `x/../${session.id}`]) {
    await assert.rejects(client.endSession(id), { status: 400 });
  }
  for (const id of ["", ".", ".."]) {
    await assert.rejects(client.revokeGrant(session.id, id), /not an id/);
  }
  assert.equal(await stateOf(session.id), "active");
});

test("no token is printed, or taken from the environment in place of a missing one", async () => {
  const token = process.env.POSTERN_ADMIN_TOKEN ?? "";
  const made = await admin.createToken({ name: randomUUID(), role: "viewer" });
  await using session = await admin.session({ profile: "default" });
  const printed = inspect([admin, made, session]) + JSON.stringify(admin);
  assert(printed.includes(made.name) && printed.includes(session.id));
  for (const secret of [token, made.token, session.token]) assert(!printed.includes(secret));
  for (const bad of [`${token}\n${token}`, "", undefined]) {
    assert.throws(
      () => new Postern({ token: bad }),
      (error) => !inspect(error).includes(token),
    );
  }
});

test("a delivery is verified", () => {
  const { secret, body, headers } = given;
  assert.equal(verifyWebhook(secret, body, headers).pool, "delivered");
  assert.equal(verifyWebhook(secret, Buffer.from(body), new Headers(headers)).type, "pool.created");
  assert.throws(() => verifyWebhook(secret, body.replace("12.5", "99.5"), headers), WebhookError);
  assert.throws(() => verifyWebhook(secret.replace("YSB", "ZSB"), body, headers), WebhookError);
  assert.throws(() => verifyWebhook(secret, body, {}), WebhookError);
});
