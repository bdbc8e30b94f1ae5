// Queries, and is refused. The argument holds settings for node-postgres, as JSON.
const { once } = require("node:events");
const http = require("node:http");
const { Client } = require("pg");

// node-postgres takes no proxy, but it takes a socket.
async function throughProxy() {
  const { hostname, port, password } = new URL(process.env.HTTPS_PROXY);
  const path = `${process.env.PGHOST}:${process.env.PGPORT}`;
  const headers = { "proxy-authorization": `Bearer ${password}` };
  const request = http.request({ method: "CONNECT", agent: false, hostname, port, path, headers });
  const [, socket] = await once(request.end(), "connect");
  socket.connect = () => process.nextTick(() => socket.emit("connect"));
  return socket;
}

async function user(settings) {
  const stream = process.env.HTTPS_PROXY && (await throughProxy());
  const client = new Client({ ...JSON.parse(process.argv[2]), ...settings, stream });
  await client.connect();
  const { rows } = await client.query("SELECT user, $1::int AS sent", [7]);
  await client.end();
  return `${rows[0].user} ${rows[0].sent}`;
}

user({})
  .then(console.log)
  .then(() => user({ password: "wrong" }))
  .catch((error) => console.log(error.message));
