// Keeping what is on the page fresh.

import { useLayoutEffect, useState } from "preact/hooks";
import { signOut, Unauthorized } from "./api.js";

/**
 * @template T
 * @typedef {{data?: T, error?: Error, loadedAt?: number, isBusy: boolean}} Loaded
 */

export const OFTEN = 2000;
export const SELDOM = 10_000;
export const NEVER = Infinity;
/** A slow call is repeated less often, so that an open tab keeps no store busy. */
const IDLE_FACTOR = 10;

/**
 * Loads again at intervals, when `inputs` change, and after any change that the user makes.
 * The last data stays through a failure.
 * @template T
 * @param {() => Promise<T>} load
 * @param {unknown[]} inputs
 * @param {number | ((data: T) => number)} [interval] Zero goes on at once.
 * @returns {Loaded<T>}
 */
export function useLoad(load, inputs, interval = OFTEN) {
  const [state, setState] = useState(/** @type {Loaded<T>} */ ({ isBusy: true }));
  useLayoutEffect(() => {
    let [timer, round] = [0, 0];
    async function run() {
      clearTimeout(timer);
      const [mine, start] = [++round, Date.now()];
      let wait = interval === NEVER ? NEVER : OFTEN;
      try {
        const data = await load();
        if (mine !== round) return;
        setState({ data, loadedAt: Date.now(), isBusy: false });
        wait = typeof interval === "number" ? interval : interval(data);
        wait &&= Math.max(wait, (Date.now() - start) * IDLE_FACTOR);
      } catch (error) {
        if (mine !== round) return;
        if (error instanceof Unauthorized) return signOut();
        setState((last) => ({ ...last, error: /** @type {Error} */ (error), isBusy: false }));
      }
      if (wait !== NEVER) timer = setTimeout(runIfSeen, wait);
    }
    const runIfSeen = () => document.hidden || run();
    const listening = new AbortController();
    if (interval !== NEVER) {
      addEventListener("changed", run, listening);
      addEventListener("visibilitychange", runIfSeen, listening);
    }
    setState((last) => ({ ...last, isBusy: true }));
    run();
    return () => {
      round++;
      clearTimeout(timer);
      listening.abort();
    };
  }, inputs);
  return state;
}
