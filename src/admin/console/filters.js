// Fields that set a parameter of the page's address.

import { h } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { icon } from "./icons.js";
import { setParams } from "./route.js";
import { entered, html } from "./view.js";

const TYPING_PAUSE_MS = 200;

/**
 * @param {string} param
 * @param {string} label
 * @param {string} value
 * @param {Record<string, string>} options
 */
export const select = (param, label, value, options) => html`
  <select id=${param} aria-label=${label} value=${value}
    onChange=${(/** @type {Event} */ event) => setParams({ [param]: entered(event) })}>
    ${Object.entries(options).map(([key, text]) => html`<option value=${key}>${text}</option>`)}
  </select>`;

/**
 * @param {string} param
 * @param {string} label
 * @param {string | undefined} value
 * @param {string[]} [suggestions]
 */
export const searchField = (param, label, value, suggestions = []) =>
  h(SearchField, { key: param, param, label, value: value ?? "", suggestions });

/** @param {{param: string, label: string, value: string, suggestions: string[]}} props */
function SearchField({ param, label, value, suggestions }) {
  const [field, timer] = [useRef(/** @type {HTMLInputElement | null} */ (null)), useRef(0)];
  useLayoutEffect(() => {
    // The address lags behind the keys, and must not undo them.
    if (field.current && !timer.current && field.current.value.trim() !== value) {
      field.current.value = value;
    }
  }, [value]);
  useLayoutEffect(() => () => clearTimeout(timer.current), []);
  const onInput = (/** @type {Event} */ event) => {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      timer.current = 0;
      setParams({ [param]: entered(event).trim() });
    }, TYPING_PAUSE_MS);
  };
  return html`
    <label class="search">
      ${icon("search")}
      <input id=${param} ref=${field} type="search" aria-label=${label} placeholder=${label}
        list=${suggestions.length > 0 ? `${param}-list` : null} maxlength="1024" autocomplete="off"
        spellcheck=${false} onInput=${onInput} />
      <datalist id="${param}-list">${suggestions.map((it) => html`<option value=${it} />`)}</datalist>
    </label>`;
}

/**
 * A filter that came with a link, and can only be removed.
 * @param {Record<string, string>} params
 * @param {string[]} names
 */
export const fixedFilters = (params, ...names) =>
  names
    .filter((name) => params[name])
    .map(
      (name) => html`
        <button class="filter" type="button" title="Remove this filter"
          onClick=${() => setParams({ [name]: "" })}>
          <span>${name}: ${params[name]}</span>${icon("close")}
        </button>`,
    );
