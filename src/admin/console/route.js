// Addresses. All that a page shows is in the fragment: `#/PAGE/NAME?PARAMETERS`.

/** @import {Query} from "./types" */
import { useLayoutEffect, useState } from "preact/hooks";
import { queryString } from "./api.js";

function current() {
  const [, path, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash) ?? ["", "", ""];
  const [page, name = ""] = path.split("/");
  return { path, page, name, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function useRoute() {
  const [route, setRoute] = useState(current);
  useLayoutEffect(() => addEventListener("hashchange", () => setRoute(current())), []);
  return route;
}

/**
 * @param {string} path
 * @param {Query} [params]
 */
export const address = (path, params = {}) => `#/${path}${queryString(params)}`;

/**
 * This page's address, with some parameters changed.
 * @param {Query} changes
 */
export function here(changes) {
  const { path, params } = current();
  return address(path, { ...params, ...changes });
}

/**
 * Changes a filter. That goes back to the first page, and adds nothing to the history.
 * @param {Query} changes
 */
export const setParams = (changes) => location.replace(here({ page: "", before: "", ...changes }));
