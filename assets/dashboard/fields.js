// The plain controls of a job's form. Each reads as its field's value, or as undefined if it is left empty.

import { h, newId } from "./dom.js";

/** @import { Child } from "./dom.js" */
/** @import { Field } from "./job-kinds.js" */
/** @import { Model } from "./types.js" */

/**
 * @typedef {{node: HTMLElement, read(): unknown, wide?: boolean}} Control
 * @typedef {{signal: AbortSignal, models: Model[]}} Context
 */

/**
 * @param {Child | Child[]} label
 * @param {HTMLElement} control
 * @param {Child | Child[]} [hint]
 */
export function labelled(label, control, hint) {
  control.id = newId();
  const note = hint && h("p", { class: "hint", id: `${control.id}-hint` }, hint);
  if (note) control.setAttribute("aria-describedby", note.id);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, note);
}

/** @param {Field} field */
export const title = ({ label, required }) => [label, !required && h("span", { class: "optional" }, " (optional)")];

/**
 * @param {"radio" | "checkbox"} type
 * @param {string} name
 * @param {string} value
 * @param {string} text
 * @param {boolean} checked
 */
export const tick = (type, name, value, text, checked = false) =>
  h("label", { class: "tick" }, h("input", { type, name, value, checked }), h("span", {}, text));

/** @param {HTMLElement} group */
export const ticked = (group) =>
  [...group.querySelectorAll("input")].filter((box) => box.checked).map((box) => box.value);

/**
 * @param {string} text
 * @param {string | RegExp} separator
 */
export const split = (text, separator) => text.split(separator).flatMap((item) => item.trim() || []);

/**
 * A control that is typed into.
 * @param {Field} field
 * @param {HTMLInputElement | HTMLTextAreaElement} input
 * @param {(text: string) => unknown} parse
 * @returns {Control}
 */
export function typed(field, input, parse) {
  input.required = field.required ?? false;
  input.placeholder = field.placeholder ?? "";
  const read = () => (input.value.trim() ? parse(input.value.trim()) : undefined);
  return { node: labelled(title(field), input, field.hint), read, wide: field.required };
}

/** @param {Field} field */
export const text = (field) => typed(field, h("input", { maxlength: 200 }), String);

/** @param {Field} field */
export const count = (field) => typed(field, h("input", { type: "number", min: 1, step: 1 }), Number);

/** @param {Field} field */
export const words = (field) => typed(field, h("input"), (text) => split(text, ","));

/** @param {Field} field */
export const lines = (field) => typed(field, h("textarea", { rows: 4 }), (text) => split(text, "\n"));

/** @param {Field} field */
export const numbers = (field) =>
  typed(field, h("input"), (text) =>
    split(text, /[,\s]/).map((item) => {
      if (!Number.isFinite(Number(item))) throw new Error(`${field.label}: “${item}” is not a number.`);
      return Number(item);
    }),
  );

/**
 * @param {Field} field
 * @returns {Control}
 */
export function flag(field) {
  const node = tick("checkbox", field.name, "on", field.label, field.initial === true);
  return { node, read: () => ticked(node).length > 0, wide: true };
}

/**
 * One of a few, the first to start with.
 * @param {Field} field
 * @returns {Control}
 */
export function choice({ name, label, options = {} }) {
  const radios = Object.entries(options).map(([value, text], index) => tick("radio", name, value, text, index === 0));
  const node = h("fieldset", {}, h("legend", {}, label), radios);
  return { node, read: () => ticked(node)[0], wide: true };
}

/**
 * @param {Field} field
 * @returns {Control}
 */
export function choices({ name, label, hint, options = {}, initial }) {
  const boxes = Object.entries(options).map(([value, text]) =>
    tick("checkbox", name, value, text, Array.isArray(initial) && initial.includes(value)),
  );
  const note = hint && h("p", { class: "hint" }, hint);
  const node = h("fieldset", {}, h("legend", {}, label), h("div", { class: "ticks" }, boxes), note);
  return { node, read: () => (ticked(node).length > 0 ? ticked(node) : undefined), wide: true };
}
