// The audit lines that match one filter: the latest, the new ones as they come, and older ones.

/** @import {Decision, Query} from "./types" */
import { read } from "./api.js";

/** How many calls may search further back before the user is asked. */
const SEARCHES = 20;

export class Feed {
  /** @type {Decision[]} */
  #rows = [];
  /** Where the search for older lines goes on. It is null at the start of the log. */
  #next = /** @type {string | null | undefined} */ (undefined);
  #reached = /** @type {string | null} */ (null);
  #isFromFile = true;
  #wanted = 0;
  #searchesLeft = 0;
  #turn = Promise.resolve();

  /**
   * @param {Query} filter
   * @param {string | undefined} end Where to start. Without it, at the end of the log.
   * @param {string | undefined} since No older lines are expected.
   */
  constructor(filter, end, since) {
    this.filter = filter;
    this.end = end;
    this.since = since;
  }

  /**
   * Makes the call or two that are due, and gives what is known then.
   * @param {number} wanted
   * @param {boolean} isPaused
   */
  async advance(wanted, isPaused) {
    const step = async () => {
      if (wanted > this.#wanted) {
        if (this.#isPastSince()) this.since = undefined;
        [this.#wanted, this.#searchesLeft] = [wanted, SEARCHES];
      }
      if (this.#next !== undefined && !isPaused) await this.#readNewer();
      if (this.#isSearching()) await this.#readOlder();
    };
    this.#turn = this.#turn.then(step, step);
    await this.#turn;
    return {
      rows: this.#rows,
      hasOlder: this.#next !== null,
      isSearching: this.#isSearching(),
      /** All that was expected has been read. */
      isWhole: this.#next === null || (this.#isPastSince() && this.#rows.length < this.#wanted),
      reached: this.#reached,
      isFromFile: this.#isFromFile,
    };
  }

  #isPastSince() {
    return Date.parse(this.#reached ?? "") < Date.parse(this.since ?? "");
  }

  #isSearching() {
    const hasRoom = this.#rows.length < this.#wanted && this.#searchesLeft > 0;
    return hasRoom && this.#next !== null && !this.#isPastSince();
  }

  async #readOlder() {
    const [before, limit] = [this.#next ?? this.end, this.#wanted - this.#rows.length];
    const query = { ...this.filter, before, since: this.since, limit: Math.min(limit, 1000) };
    const page = await read("decisions", query);
    this.#rows = [...this.#rows, ...page.decisions];
    [this.#next, this.#reached, this.#isFromFile] = [page.next, page.reached, page.from_file];
    this.end ??= page.end;
    this.#searchesLeft--;
  }

  async #readNewer() {
    const limit = Math.min(this.#wanted, 1000);
    const page = await read("decisions", { ...this.filter, after: this.end, limit });
    this.end = page.end;
    // With a `next`, there is a gap between these and the lines that are held.
    if (page.next) [this.#rows, this.#next, this.#reached] = [[], page.next, null];
    this.#rows = [...page.decisions, ...this.#rows];
    if (this.#rows.length > this.#wanted) {
      this.#rows = this.#rows.slice(0, this.#wanted);
      [this.#next, this.#reached] = [this.#rows[this.#wanted - 1].cursor, null];
    }
  }
}
