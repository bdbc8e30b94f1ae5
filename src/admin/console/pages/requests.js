// Every request, as it is decided.

/** @import {PageProps} from "../types" */
import { h } from "preact";
import { DecisionList } from "../decisions.js";
import { card, heading } from "../parts.js";

/** @param {PageProps} props */
export function RequestsPage({ params, status }) {
  return [
    heading("Requests", "What sandboxes asked for, and what was decided. Open one to see why."),
    card("decisions", null, null, h(DecisionList, { params, status })),
  ];
}
