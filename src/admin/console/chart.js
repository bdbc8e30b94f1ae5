// A chart of stacked bars.

import { useState } from "preact/hooks";
import { html } from "./view.js";

/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {{name: string, colour: string}[]} series The colour is a class of the stylesheet.
 * @property {{label: string, values: number[]}[]} bars
 * @property {(value: number) => string} format
 */

/**
 * The next of 1, 2, 4 and 10 times a power of ten, so that its half is round too.
 * @param {number} highest
 */
function roundUp(highest) {
  const unit = 10 ** Math.floor(Math.log10(highest || 1));
  return unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= highest) ?? 10);
}

/** @param {number[]} values */
const sum = (values) => values.reduce((total, value) => total + value, 0);

/** @param {Chart} chart */
export function BarChart({ title, series, bars, format }) {
  const [chosen, choose] = useState(-1);
  const top = roundUp(Math.max(0, ...bars.map((bar) => sum(bar.values))));
  const onKeyDown = (/** @type {KeyboardEvent} */ { key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) choose((chosen + step + bars.length) % bars.length);
  };
  const columns = bars.map(
    ({ values }, place) => html`
      <div class=${place === chosen ? "bar chosen" : "bar"} onPointerEnter=${() => choose(place)}>
        ${values.map(
          (value, n) =>
            value > 0 &&
            html`<i class=${series[n].colour} style="height:${(100 * value) / top}%" />`,
        )}
      </div>`,
  );
  const bar = bars[chosen];
  const key = (/** @type {number} */ n) => html`<i class="key ${series[n].colour}" />`;
  const ticks = new Set([0, Math.floor((bars.length - 1) / 2), bars.length - 1]);
  return html`
    <figure class="chart">
      <div class="scale">${[top, top / 2, 0].map((it) => html`<span>${format(it)}</span>`)}</div>
      <div class="plot" tabindex="0" role="group" aria-label="${title}. The arrow keys read each bar."
        onKeyDown=${onKeyDown} onFocus=${() => chosen < 0 && choose(bars.length - 1)}
        onBlur=${() => choose(-1)} onPointerLeave=${() => choose(-1)}>
        ${columns}
        <div class="readout ${chosen < bars.length / 2 ? "right" : "left"}" aria-live="polite">
          ${bar && html`<b>${bar.label}</b>`}
          ${bar?.values.map(
            (value, n) => html`<p>${key(n)}<span>${series[n].name}</span>${format(value)}</p>`,
          )}
        </div>
      </div>
      <div class="ticks">${[...ticks].map((place) => html`<span>${bars[place]?.label}</span>`)}</div>
      ${
        series.length > 1 &&
        html`<figcaption>${series.map(({ name }, n) => html`<p>${key(n)}<span>${name}</span></p>`)}</figcaption>`
      }
    </figure>`;
}
