// Node's servers with their defaults. The arguments are the address, two ports and a PEM file.
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { buffer } from "node:stream/consumers";

const [address, plainPort, tlsPort, file] = process.argv.slice(2);

async function respond(request, response) {
  const body = await buffer(request);
  response.write(`${request.method} ${decodeURIComponent(request.url)} ${body.length}\n`);
  setTimeout(() => (request.url === "/destroy" ? response.destroy() : response.end("end")), 50);
}

const pem = readFileSync(file);
http.createServer(respond).listen(plainPort, address);
https.createServer({ cert: pem, key: pem }, respond).listen(tlsPort, address);
