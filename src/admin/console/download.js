// Files that the user saves.

import { printable } from "./view.js";

/**
 * @param {string} name
 * @param {Blob} content
 */
export function download(name, content) {
  const href = URL.createObjectURL(content);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {(string | number | null)[][]} rows */
export function csv(rows) {
  const lines = rows.map((row) => `${row.map((it) => cell(`${it ?? ""}`)).join(",")}\n`);
  return new Blob(lines, { type: "text/csv" });
}

/**
 * Text that no spreadsheet takes for a formula. Sandboxes choose the names of models.
 * @param {string} text
 */
function cell(text) {
  // Where the list separator is a semicolon, a cell also starts after each of those.
  const safe = printable(text).replace(/(^|;)(?=[ "]*[-=+@＝＋－＠])/g, "$1'");
  return /[",]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}
