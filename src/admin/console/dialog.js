// Modal dialogs. The browser keeps the focus inside, and closes them on Escape.

/** @import {View} from "preact" */
import { h, render } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { withCode } from "./parts.js";
import { html } from "./view.js";

/** @param {{id: string, label: string, onClose: () => void, body: View}} props */
export function Modal({ id, label, onClose, body }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => dialog.current?.showModal(), []);
  return html`
    <dialog id=${id} ref=${dialog} aria-label=${label} closedby="any" onClose=${onClose}>
      ${body}
    </dialog>`;
}

/** @param {Event} event */
export const closeDialog = (event) =>
  /** @type {Element} */ (event.target).closest("dialog")?.close();

/** Thrown to have the user confirm. The same values then go through. */
export class Warning extends Error {}

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {View} body
 * @property {string} action
 * @property {boolean} [isDestructive]
 * @property {(values: Record<string, string>, isConfirmed: boolean) => Promise<unknown>} submit
 */

/**
 * Shows a form until it is submitted without an error, or cancelled.
 * @param {Question} question
 */
export function ask(question) {
  const holder = document.body.appendChild(document.createElement("div"));
  const onClose = () => {
    render(null, holder);
    holder.remove();
  };
  render(h(Modal, { id: "ask", label: question.title, onClose, body: h(Form, question) }), holder);
}

/** @param {Question} question */
function Form({ title, body, action, isDestructive, submit }) {
  const [problem, setProblem] = useState(/** @type {Error | null} */ (null));
  const [isBusy, setBusy] = useState(false);
  const isWarned = problem instanceof Warning;
  const onSubmit = async (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    if (isBusy) return;
    const entries = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
    setBusy(true);
    try {
      await submit(Object.fromEntries(entries.map(([key, it]) => [key, `${it}`.trim()])), isWarned);
      closeDialog(event);
    } catch (error) {
      setProblem(/** @type {Error} */ (error));
      setBusy(false);
    }
  };
  return html`
    <form onSubmit=${onSubmit} onInput=${() => setProblem(null)}>
      <h2>${title}</h2>
      ${body}
      <p id="ask-error" role="alert" class=${isWarned ? "warn" : "bad"}>
        ${problem && withCode(problem.message)}
      </p>
      <div class="actions">
        <button id="ask-cancel" type="button" onClick=${closeDialog}>Cancel</button>
        <button id="ask-confirm" class=${isDestructive ? "danger" : "primary"} aria-busy=${isBusy}>
          ${isWarned ? `${action} anyway` : action}
        </button>
      </div>
    </form>`;
}

/**
 * @param {string} name
 * @param {string} label
 * @param {string} [value]
 */
export const textField = (name, label, value = "") => html`
  <label>${label}
    <input id=${name} name=${name} defaultValue=${value} required autocomplete="off"
      spellcheck=${false} onFocus=${(/** @type {Event} */ event) => /** @type {HTMLInputElement} */ (event.target).select()} />
  </label>`;

/**
 * @param {string} name
 * @param {string} label
 * @param {Record<string, string>} options
 */
export const choiceField = (name, label, options, chosen = "") => html`
  <label>${label}
    <select id=${name} name=${name}>
      ${Object.entries(options).map(
        ([key, text]) =>
          html`<option value=${key} defaultSelected=${key === chosen}>${text}</option>`,
      )}
    </select>
  </label>`;
