// Makes the requests with `fetch`, in Node or in a page. See fetch.py for the formats.
export async function outcomes(requests) {
  const all = {};
  for (const { name, url, method, upload, headers } of requests) {
    try {
      const body = upload ? new Uint8Array(upload).fill(97) : undefined;
      const signal = globalThis.process && AbortSignal.timeout(30_000);
      const options = { method, headers, body, signal, redirect: "manual", cache: "no-store" };
      const response = await fetch(url, options);
      const bytes = new Uint8Array(await response.arrayBuffer());
      const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
      all[name] = response.headers.has("x-postern-refusal")
        ? { refusal: new TextDecoder().decode(bytes) }
        : {
            status: response.status,
            probe: response.headers.get("x-probe"),
            body: Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join(""),
          };
    } catch (error) {
      all[name] = { error: `${error.cause ?? error}` };
    }
  }
  return JSON.stringify(all);
}

if (globalThis.process) {
  const { readFileSync } = await import("node:fs");
  console.log(await outcomes(JSON.parse(readFileSync(process.argv[2], "utf8"))));
}
