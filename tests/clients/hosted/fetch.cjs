// Prints the answer to one request, made through the SOCKS5 proxy in https_proxy.
const { SocksProxyAgent } = require("socks-proxy-agent");

const agent = new SocksProxyAgent(process.env.https_proxy);
const headers = { authorization: `Bearer ${process.env.ECHO_KEY}` };
require("node:https").get(process.argv[2], { agent, headers }, (it) => it.pipe(process.stdout));
