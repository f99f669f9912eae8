// The form that starts a job of any kind.

import { submit } from "./api.js";
import { checkpoint } from "./checkpoint-field.js";
import { h } from "./dom.js";
import { choice, choices, count, flag, labelled, lines, numbers, text, words } from "./fields.js";
import { KINDS } from "./job-kinds.js";
import { model, models, references } from "./model-fields.js";
import { can } from "./session.js";
import { discovery, set } from "./stored-fields.js";
import { upload } from "./upload.js";
import { empty, errorBox, notify, perform } from "./widgets.js";

/** @import { Context, Control } from "./fields.js" */
/** @import { Field, Kind } from "./job-kinds.js" */
/** @import { Job } from "./types.js" */
/** @import { Parcel } from "./upload.js" */

/** @type {Record<Field["type"], (field: Field, context: Context) => Control | Promise<Control>>} */
const CONTROLS = {
  checkpoint,
  choice,
  choices,
  count,
  discovery,
  flag,
  lines,
  model,
  models,
  numbers,
  references,
  set,
  text,
  words,
};

/**
 * @param {string} name Of the kind.
 * @param {Context} context
 */
export async function jobForm(name, context) {
  const kind = KINDS[name];
  if (!kind) return empty("There is no such kind of job.");
  if (!can("write")) return empty("This key can only read. Starting a job needs one with the write scope.");
  const controls = await Promise.all(
    kind.fields.map(async (field) => ({ name: field.name, ...(await CONTROLS[field.type](field, context)) })),
  );
  const further = kind.example && advanced(kind.example);
  const errors = errorBox();
  const button = h("button", { class: "primary" }, kind.verb);
  const cells = controls.map(({ node, wide }) => h("div", { class: wide && "wide" }, node));
  const form = h(
    "form",
    { class: "card stack" },
    h("div", { class: "fields" }, cells),
    further?.node,
    errors.node,
    button,
  );
  for (const edit of ["input", "drop"]) form.addEventListener(edit, errors.clear);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    perform(button, errors, async () => {
      const values = Object.fromEntries(controls.map(({ name, read }) => [name, read()]));
      const job = await start(kind, { ...values, ...further?.read() });
      const href = `#/${job.kind === "attribution" ? "audit" : "jobs"}/${job.id}`;
      if (context.signal.aborted) notify("The job has started. ", h("a", { href }, "Open it"));
      else location.hash = href;
    });
  });
  return form;
}

/**
 * @param {Kind} kind
 * @param {Record<string, unknown>} values
 * @returns {Promise<Job>}
 */
function start({ route, fields }, values) {
  const source = fields.find(({ type }) => type === "checkpoint")?.name;
  if (!source || typeof values[source] === "string") return submit(route, values);
  const { [source]: files, ...options } = values;
  const parcel = /** @type {Parcel} */ (files);
  // The server knows an upload only by an id, which nobody would recognise later.
  const known = parcel.name.replaceAll(":", "-").slice(0, 200);
  options.label ??= known;
  if ("name" in options) options.name ??= known;
  return upload(route, parcel, options);
}

/** @param {object} example */
function advanced(example) {
  const input = h("textarea", { rows: 4, class: "code", spellcheck: "false", placeholder: JSON.stringify(example) });
  const reference = h("a", { href: "/docs", target: "_blank" }, "API reference");
  const hint = ["They override the fields above. The ", reference, " lists them all."];
  const node = h("details", {}, h("summary", {}, "Advanced"), labelled("Further fields, as JSON", input, hint));
  /** @returns {object} */
  const read = () => {
    try {
      const fields = JSON.parse(input.value.trim() || "{}");
      if (fields?.constructor !== Object) throw new Error("they must stand in one object, between { and }");
      return fields;
    } catch (error) {
      node.open = true;
      input.focus();
      throw new Error(`The further fields cannot be read: ${/** @type {Error} */ (error).message}.`);
    }
  };
  return { node, read };
}
