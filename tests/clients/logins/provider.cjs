// oidc-provider, with rotating refresh tokens. It prints each token that it issues, and each refusal.
const fs = require("node:fs");
const https = require("node:https");

const { Provider, errors } = require("oidc-provider");

const [address, identity, clientSecret] = process.argv.slice(2);
const EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange";

const provider = new Provider("https://id.logins.test:8444", {
  clients: [
    {
      client_id: "agents",
      client_secret: clientSecret,
      grant_types: [EXCHANGE],
      response_types: [],
      redirect_uris: [],
    },
  ],
  features: {
    deviceFlow: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true, allowedPolicy: () => true },
  },
  rotateRefreshToken: true,
  ttl: { AccessToken: 8 },
});

provider.registerGrantType(
  EXCHANGE,
  async (context) => {
    const { client, params } = context.oidc;
    const subject = await provider.AccessToken.find(params.subject_token);
    if (!subject) throw new errors.InvalidRequest("no such token");
    const grant = new provider.Grant({ accountId: subject.accountId, clientId: client.clientId });
    grant.addOIDCScope(params.scope);
    const grantId = await grant.save();
    const { accountId } = subject;
    const token = new provider.AccessToken({ accountId, client, grantId, scope: params.scope });
    context.body = { access_token: await token.save(), token_type: "Bearer", expires_in: 8 };
  },
  ["subject_token", "subject_token_type", "scope"],
);

provider.use(async (context, next) => {
  await next();
  if (context.path === "/token") {
    const { grant_type: grant, client_id: client } = context.oidc.params;
    console.log(JSON.stringify({ grant, client, ...context.body }));
  }
});

const pem = fs.readFileSync(identity);
https.createServer({ cert: pem, key: pem }, provider.callback()).listen(8444, address);
