// Starts a dev server, and has Playwright open its page, which loads a script over HTTPS.
const { execFileSync, execSync } = require("node:child_process");
const { realpathSync } = require("node:fs");
const { createServer } = require("node:http");
const { dirname } = require("node:path");

const which = (name) => execSync(`command -v ${name}`).toString().trim();
const { chromium } = require(dirname(realpathSync(which("playwright-core"))));

const greeting = execFileSync("node", ["node_modules/@acme/greet"]);
const html = `<!doctype html><script src="https://cdn.test/title.js"></script><p>${greeting}`;
const server = createServer((_, response) => response.end(html)).listen(3000, async () => {
  const browser = await chromium.launch({ executablePath: which("chromium") });
  const page = await browser.newPage();
  await page.goto("http://localhost:3000/");
  console.log("page:", await page.title(), await page.innerText("p"));
  await browser.close();
  server.close();
});
