// Prints a key set, and forwarded requests with the URL that Vercel's own verifier reads in each.
const { generateKeyPairSync, sign } = require("node:crypto");
const { defineSandboxProxy } = require("@vercel/sandbox/proxy");

const [issuer, audience] = process.argv.slice(2);
const [pair, forger] = [0, 1].map(() => generateKeyPairSync("rsa", { modulusLength: 2048 }));
const keys = { keys: [{ ...pair.publicKey.export({ format: "jwk" }), kid: "a", use: "sig" }] };
globalThis.fetch = async (url) => Response.json(`${url}` === `${issuer}/.well-known/jwks` && keys);
const verifier = defineSandboxProxy((request) => new Response(request.url), { allow: () => true });
const now = Math.floor(Date.now() / 1000);

async function forward({ path = "/a", scheme = "https", claims = {}, key = pair.privateKey }) {
  const ids = { team_id: "team_1", project_id: "prj_1", sandbox_id: "sbx_1", sandbox_name: "a" };
  const parts = [
    { alg: "RS256", kid: "a" },
    { iss: issuer, aud: audience, exp: now + 600, ...ids, ...claims },
  ];
  const signed = parts.map((it) => Buffer.from(JSON.stringify(it)).toString("base64url")).join(".");
  const headers = {
    "vercel-sandbox-oidc-token": `${signed}.${sign("sha256", signed, key).toString("base64url")}`,
    "vercel-forwarded-scheme": scheme,
    "vercel-forwarded-host": "www.echo.test",
    "vercel-forwarded-port": scheme === "https" ? "443" : "80",
    "vercel-forwarded-path": path,
  };
  const response = await verifier(new Request(audience + path, { headers }));
  return { headers, url: response.ok ? await response.text() : null };
}

const cases = [
  { path: "/" },
  { path: "/@scope%2fname?a=b%20c" },
  { path: "/api/session", scheme: "http" },
  { claims: { aud: ["other", audience] } },
  { claims: { nbf: now + 30 } },
  { claims: { exp: now - 600 } },
  { claims: { nbf: now + 600 } },
  { claims: { aud: `${audience}/other` } },
  { claims: { iss: "https://oidc.outsider.test/acme" } },
  { claims: { team_id: undefined } },
  { key: forger.privateKey },
];
Promise.all(cases.map(forward)).then((requests) => console.log(JSON.stringify({ keys, requests })));
