import { ApiError, isTransient } from "./errors.js";
import { Operations } from "./operations.js";
import type { Credentials, Entry, Event, Session } from "./schema.js";
import type { CallOptions } from "./transport.js";

const END_WITHIN_MS = 30_000;
const FOLLOW_WITHIN_MS = 300_000;
// The server sends a line every 10 s.
const STREAM_SILENCE_MS = 45_000;
// Only a page moves the cursor past what a filter leaves out. Left behind, it would tell of a gap.
const STREAM_LIFETIME_MS = 300_000;

/** A session that is kept alive until it is disposed of. */
export interface OpenSession extends Credentials, AsyncDisposable {
  /** Ends it, as leaving an `await using` block does, and gives its usage. */
  end(): Promise<Session>;
}

export interface FollowOptions {
  /** The id of the last event that was dealt with. Default: start at the oldest. */
  after?: number | "latest";
  /** Globs, such as `budget.*`. */
  type?: string[];
  session?: string;
  pool?: string;
  /** How long to go on reconnecting. Default: 300,000. */
  retryForMs?: number;
  signal?: AbortSignal;
}

/** The admin API, with a method for each call. */
export class Postern extends Operations {
  /** Makes a session, and keeps it alive. Use it with `await using`, or call its `end`. */
  async session(settings: Parameters<Operations["createSession"]>[0]): Promise<OpenSession> {
    // With an id of its own, it can be ended even if the response to its creation is lost.
    const id = settings.id ?? crypto.randomUUID();
    const credentials = await this.createSession({ ...settings, id }).catch(async (error) => {
      const wasRefused = error instanceof ApiError && !isTransient(error);
      if (id !== settings.id && !wasRefused) await this.endSession(id).catch(() => {});
      throw error;
    });
    const done = new AbortController();
    void this.#keepAlive(id, done.signal);
    const end = () => {
      done.abort();
      return this.#end(id);
    };
    return Object.defineProperties(credentials as OpenSession, {
      end: { value: end },
      [Symbol.asyncDispose]: { value: end },
    });
  }

  /**
   * Gives each event after `after`, once and in order, and waits for more. It reconnects, and
   * throws `EventGap` if events were lost. A newer server may send types that `Event` lacks.
   */
  async *followEvents(options: FollowOptions = {}): AsyncGenerator<Event, void> {
    let { after, retryForMs = FOLLOW_WITHIN_MS, signal, ...filters } = options;
    // A wrong address fails at once. Only a server that has answered is waited for.
    let pauseAfter = this.#backoff("following events", 0);
    for (;;) {
      try {
        for (let more = true; more; ) {
          const page = await this.listEvents({ ...filters, after }, { signal });
          pauseAfter = this.#backoff("following events", retryForMs);
          ({ next: after, more } = page);
          yield* page.events;
        }
        const fields = { ...filters, after, follow: true };
        const stream = { method: "GET", path: "/v1/events", ids: {}, fields };
        const streamEnds = performance.now() + STREAM_LIFETIME_MS;
        for await (const line of this.lines(stream, { signal, timeoutMs: STREAM_SILENCE_MS })) {
          if (line) {
            const event: Event = JSON.parse(line);
            after = event.id;
            yield event;
          }
          if (performance.now() > streamEnds) break;
        }
        await sleep(100, signal);
      } catch (error) {
        await sleep(pauseAfter(error), signal);
      }
    }
  }

  /** Gives each entry after the cursor `after`, up to the newest. */
  async *exportLedger(
    { after = 0, pageSize = 1000 }: { after?: number; pageSize?: number } = {},
    options: CallOptions = {},
  ): AsyncGenerator<Entry, void> {
    for (;;) {
      const { entries, next } = await this.readLedger({ after, limit: pageSize }, options);
      if (next === after) return;
      yield* entries;
      after = next;
    }
  }

  async #keepAlive(id: string, signal: AbortSignal): Promise<void> {
    let interval = 1000;
    for (let pause = 0; ; ) {
      try {
        await sleep(pause, signal, { holdsProcess: false });
        const { expires_at, last_active } = await this.keepAlive(id, { signal });
        // Both times are the server's. Look again within a minute, as the profile may change.
        const left = expires_at ? Date.parse(expires_at) - Date.parse(last_active) : Infinity;
        interval = Math.min(Math.max(left / 3, 100), 60_000);
        pause = interval;
      } catch (error) {
        if (signal.aborted) return;
        this.warn(`session ${id} was not kept alive: ${error}`);
        if (!isTransient(error)) return;
        pause = Math.min(interval, 5000);
      }
    }
  }

  async #end(id: string): Promise<Session> {
    const pauseAfter = this.#backoff(`ending session ${id}`, END_WITHIN_MS);
    for (;;) {
      try {
        return await this.endSession(id);
      } catch (error) {
        await sleep(pauseAfter(error));
      }
    }
  }

  /** Gives a function from a failure to the next pause. It throws if trying again is of no use. */
  #backoff(job: string, limitMs: number): (error: unknown) => number {
    let failingSince: number | undefined;
    return (error) => {
      failingSince ??= performance.now();
      const elapsed = performance.now() - failingSince;
      if (!isTransient(error) || elapsed >= limitMs) throw error;
      this.warn(`${job} failed, and will be tried again: ${error}`);
      return Math.min(Math.max(elapsed, 100), 5000, limitMs - elapsed);
    };
  }
}

function sleep(ms: number, signal?: AbortSignal, { holdsProcess = true } = {}): Promise<void> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const abort = () => {
      clearTimeout(timer);
      reject(signal?.reason);
    };
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", abort);
      resolve();
    }, ms);
    if (!holdsProcess) (timer as { unref?: () => void }).unref?.();
    signal?.addEventListener("abort", abort, { once: true });
  });
}
