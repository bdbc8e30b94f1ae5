// Templates. Text only ever becomes text nodes: sandboxes choose much of it.

/** @import {View} from "preact" */
import htm from "htm";
import { h } from "preact";

/** Characters that hide or reorder the text around them. */
const INVISIBLE = /[\p{C}\p{Zl}\p{Zp}]/gu;

/** @param {string} text */
export function printable(text) {
  return text.replace(INVISIBLE, (found) => `\\u{${found.codePointAt(0)?.toString(16)}}`);
}

/** @type {(child: View) => View} */
function escaped(child) {
  if (Array.isArray(child)) return child.map(escaped);
  return typeof child === "string" ? printable(child) : child;
}

export const html = htm.bind((tag, props, ...children) => {
  if (typeof props?.title === "string") props.title = printable(props.title);
  return h(tag, props, ...children.map(escaped));
});

/**
 * Text that keeps its line breaks and tabs.
 * @param {string} text
 */
export function preformatted(text, kind = "") {
  const lines = text.split(/\r?\n/).map((line) => line.split("\t").map(printable).join("\t"));
  return h("pre", { class: kind }, lines.join("\n"));
}

/**
 * What is typed or chosen in the field of an event.
 * @param {Event} event
 */
export const entered = (event) => /** @type {HTMLInputElement} */ (event.target).value;
