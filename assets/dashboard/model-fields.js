// The controls that name models.

import { h, newId } from "./dom.js";
import { split, tick, ticked, typed } from "./fields.js";
import { counted } from "./format.js";

/** @import { Context, Control } from "./fields.js" */
/** @import { Field } from "./job-kinds.js" */
/** @import { Model } from "./types.js" */

const AS_TYPED = { spellcheck: "false", autocapitalize: "off", autocomplete: "off" };

/**
 * People paste Hub ids, Hub addresses and paths, where the API wants a prefix.
 * @param {string} text
 * @param {Model[]} registered
 */
function modelName(text, registered) {
  if (registered.some(({ name }) => name === text)) return text;
  const address = text.match(/^https:\/\/huggingface\.co\/([\w.-]+\/[\w.-]+)(?:\/tree\/([^/]+))?\/?$/);
  if (address) return `hf:${address[1]}${address[2] ? `@${address[2]}` : ""}`;
  if (text.startsWith("/")) return `file:${text}`;
  return /^\w[\w.-]*\/[^:\s]+$/.test(text) ? `hf:${text}` : text;
}

/**
 * @param {Field} field
 * @param {Context} context
 */
export function model(field, { models }) {
  const list = newId();
  const control = typed(field, h("input", { list, ...AS_TYPED }), (text) => modelName(text, models));
  const known = models.map(({ name }) => h("option", { value: name }));
  control.node.append(h("datalist", { id: list }, known));
  return control;
}

/**
 * @param {Field} field
 * @param {Context} context
 */
export const models = (field, { models }) =>
  typed(field, h("textarea", { rows: 3, ...AS_TYPED }), (text) =>
    split(text, "\n").map((line) => modelName(line, models)),
  );

/**
 * The whole library, which is the server's default, or some of it and any other models.
 * @param {Field} field
 * @param {Context} context
 * @returns {Control}
 */
export function references({ name, label }, context) {
  const library = context.models.filter((model) => model.reference);
  const hint = "One a line. They need not be in the library.";
  const others = models({ name, label: "Other models", type: "models", hint }, context);
  const boxes = library.map((model) => tick("checkbox", name, model.name, model.name));
  const some = h("div", { class: "ticks long" }, boxes);
  const picked = h("div", { class: "stack nested", hidden: library.length > 0 }, boxes.length > 0 && some, others.node);
  const scope = h(
    "div",
    {},
    library.length > 0 &&
      tick("radio", "scope", "all", `The whole library (${counted(library.length, "reference")})`, true),
    tick("radio", "scope", "some", "Models that I choose", library.length === 0),
  );
  scope.addEventListener("change", () => picked.toggleAttribute("hidden", ticked(scope)[0] === "all"));
  const read = () => {
    if (picked.hidden) return undefined;
    const names = [...ticked(some), .../** @type {string[]} */ (others.read() ?? [])];
    // An empty list cannot be told from none in a form, where it would mean the whole library.
    if (names.length === 0 && library.length > 0) throw new Error("Choose at least one model to compare with.");
    return names.length > 0 ? names : undefined;
  };
  return { node: h("fieldset", {}, h("legend", {}, label), scope, picked), read, wide: true };
}
