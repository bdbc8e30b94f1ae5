// How a call is sent, and its response read.

import { ApiError, EventGap, PosternError, Unreachable } from "./errors.js";

const DEFAULT_URL = "http://127.0.0.1:15000";
const SECRET_FIELDS = ["token", "env", "placeholders"];

export interface Settings {
  /** Default: POSTERN_ADMIN_URL, or else http://127.0.0.1:15000. */
  url?: string;
  /** Default: POSTERN_ADMIN_TOKEN. */
  token?: string;
  /** The longest wait for a response, or for more of one. Default: 30,000. */
  timeoutMs?: number;
  /** Is told of each failure that is not thrown, such as a keepalive's. Default: `console.warn`. */
  warn?: (message: string) => void;
}

export interface CallOptions {
  signal?: AbortSignal | undefined;
  /** Replaces the client's. */
  timeoutMs?: number;
}

export type QueryOf<Operation extends { parameters: { query?: unknown } }> = NonNullable<
  Operation["parameters"]["query"]
>;
export type BodyOf<
  Operation extends { requestBody?: { content: { "application/json": unknown } } },
> = NonNullable<NonNullable<Operation["requestBody"]>["content"]["application/json"]>;

interface Call {
  method: string;
  path: string;
  ids: Record<string, string>;
  fields?: object;
  /** Set if the call has a body: the fields that go in the query all the same. */
  notInBody?: string[];
}

export class Transport {
  readonly url: string;
  protected readonly warn: (message: string) => void;
  readonly #token: string;
  readonly #timeoutMs: number;

  constructor(settings: Settings = {}) {
    const env = (globalThis as { process?: { env: Record<string, string> } }).process?.env;
    this.url = (settings.url || env?.POSTERN_ADMIN_URL || DEFAULT_URL).trim().replace(/\/+$/, "");
    if (!/^https?:\/\/[^/@]+(\/|$)/.test(this.url)) {
      throw new TypeError(`the URL must be like ${DEFAULT_URL}`);
    }
    // An empty token is a mistake, and must not fall back to a more powerful one.
    this.#token = (("token" in settings ? settings.token : env?.POSTERN_ADMIN_TOKEN) ?? "").trim();
    // `fetch` would quote a bad header in its error.
    if (!/^[ -~]+$/.test(this.#token)) {
      throw new TypeError("pass a token of printable ASCII, or set POSTERN_ADMIN_TOKEN");
    }
    this.#timeoutMs = settings.timeoutMs ?? 30_000;
    this.warn = settings.warn ?? ((message) => console.warn(`postern: ${message}`));
  }

  protected async call<T>(call: Call, options: CallOptions): Promise<T> {
    let text = "";
    for await (const chunk of this.#send(call, options)) text += chunk;
    return (text ? hideSecrets(this.#parse(text)) : undefined) as T;
  }

  protected async *lines(call: Call, options: CallOptions): AsyncGenerator<string> {
    let rest = "";
    for await (const chunk of this.#send(call, options)) {
      const lines = (rest + chunk).split("\n");
      rest = lines.pop() ?? "";
      yield* lines;
    }
  }

  protected async *objects<T>(call: Call, options: CallOptions): AsyncGenerator<T> {
    const follows = call.fields && "follow" in call.fields && call.fields.follow;
    const unlimited = follows ? { timeoutMs: Infinity } : {};
    for await (const line of this.lines(call, { ...unlimited, ...options })) {
      if (line) yield this.#parse(line) as T;
    }
  }

  /** Gives the text of a successful response, as it comes. */
  async *#send(call: Call, options: CallOptions): AsyncGenerator<string> {
    const { signal, timeoutMs = this.#timeoutMs } = options;
    const { target, body } = encode(call);
    signal?.throwIfAborted();
    const controller = new AbortController();
    const abort = () => controller.abort();
    const timeOut = () => controller.abort(new Error(`timed out after ${timeoutMs} ms`));
    const inTime = async <T>(step: Promise<T>): Promise<T> => {
      const timer = Number.isFinite(timeoutMs) ? setTimeout(timeOut, timeoutMs) : undefined;
      try {
        return await step;
      } catch (cause) {
        signal?.throwIfAborted();
        const reason = (cause as Error).cause ?? cause;
        throw new Unreachable(`no response from ${this.url}: ${reason}`, { cause });
      } finally {
        clearTimeout(timer);
      }
    };
    signal?.addEventListener("abort", abort);
    try {
      const response = await inTime(
        fetch(this.url + target, {
          method: call.method,
          headers: { authorization: `Bearer ${this.#token}`, "content-type": "application/json" },
          body,
          redirect: "manual",
          signal: controller.signal,
        }),
      );
      if (!response.ok) throw failure(response.status, await inTime(response.text()));
      const reader = response.body?.getReader();
      const decoder = new TextDecoder();
      while (reader) {
        const { done, value } = await inTime(reader.read());
        if (done) break;
        yield decoder.decode(value, { stream: true });
      }
    } finally {
      signal?.removeEventListener("abort", abort);
      // Closes the connection if the reader has left early.
      abort();
    }
  }

  #parse(text: string): unknown {
    try {
      return JSON.parse(text);
    } catch {
      throw new PosternError(`${this.url} is not the API that this client was built for`);
    }
  }
}

function encode({ path, ids, fields = {}, notInBody }: Call) {
  const query = new URLSearchParams();
  const body: [string, unknown][] = [];
  for (const [name, value] of Object.entries(fields)) {
    if (notInBody && !notInBody.includes(name)) {
      body.push([name, value]);
    } else {
      for (const item of [value ?? []].flat()) query.append(name, String(item));
    }
  }
  const escaped = path.replace(/\{(\w+)\}/g, (_, name) => segment(ids[name]));
  return {
    target: `${query}` ? `${escaped}?${query}` : escaped,
    body: notInBody ? JSON.stringify(Object.fromEntries(body)) : null,
  };
}

function segment(id: string | undefined): string {
  // No escape keeps these from naming another call's path.
  if (!id || id === "." || id === "..") throw new TypeError(`${JSON.stringify(id)} is not an id`);
  return encodeURIComponent(id);
}

function failure(status: number, text: string): ApiError {
  try {
    const { code, message } = JSON.parse(text).error;
    if (code && message) return new (status === 410 ? EventGap : ApiError)(status, code, message);
  } catch {
    // Such as a load balancer's page.
  }
  return new ApiError(status, "unexpected_response", `the response, ${status}, is not Postern's`);
}

/** Keeps credentials out of `console.log`. They can still be read, copied and serialized. */
function hideSecrets(value: unknown): unknown {
  if (value instanceof Object && "token" in value) {
    const shown = () => Object.entries(value).filter(([name]) => !SECRET_FIELDS.includes(name));
    const inspect = Symbol.for("nodejs.util.inspect.custom");
    Object.defineProperty(value, inspect, { value: () => Object.fromEntries(shown()) });
  }
  return value;
}
