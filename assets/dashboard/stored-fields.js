// The controls that choose something stored on the server: a set, or a finished discovery.

import { json, listAll } from "./api.js";
import { announce, h } from "./dom.js";
import { labelled, title } from "./fields.js";
import { shortId, when } from "./format.js";
import { upload } from "./upload.js";
import { errorBox, perform } from "./widgets.js";

/** @import { Context, Control } from "./fields.js" */
/** @import { Field } from "./job-kinds.js" */
/** @import { Job, List, StoredSet } from "./types.js" */

/** @param {StoredSet} set */
const setOption = (set) => h("option", { value: set.id }, set.name ?? `Unnamed (${shortId(set.id)})`);

/**
 * @param {Field} field
 * @param {Context} context
 * @returns {Promise<Control>}
 */
export async function set(field, { signal }) {
  const { route = "", placeholder = "None" } = field;
  /** @type {StoredSet[]} */
  const stored = await listAll(route, signal);
  const select = h("select", {}, h("option", { value: "" }, placeholder), stored.map(setOption));
  const errors = errorBox();
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  const button = h("button", { type: "button", "aria-label": `Upload: ${field.label}` }, "Upload…");
  button.addEventListener("click", () => picker.click());
  picker.addEventListener("change", () =>
    perform(button, errors, async () => {
      const files = [...(picker.files ?? [])];
      picker.value = "";
      if (!files[0]) return;
      const name = freeName(files[0].name, stored);
      /** @type {StoredSet} */
      const added = await upload(`${route}?${new URLSearchParams({ name })}`, { name, files });
      if (!stored.some(({ id }) => id === added.id)) select.append(setOption(added));
      stored.push(added);
      select.value = added.id;
      announce(`${name} is stored and chosen.`);
    }),
  );
  const node = labelled(title(field), select, field.hint);
  const row = h("div", { class: "joined" });
  select.replaceWith(row);
  row.append(select, button, picker);
  node.append(errors.node);
  const read = () => {
    if (button.ariaDisabled) throw new Error(`${field.label}: wait for the upload to finish.`);
    return select.value || undefined;
  };
  return { node, read };
}

/**
 * A name stays with its content, so an edited file needs a new one.
 * @param {string} fileName
 * @param {StoredSet[]} stored
 */
function freeName(fileName, stored) {
  const stem = (fileName.replace(/\.[^.]*$/, "") || "set").replaceAll(":", "-").slice(0, 190);
  let name = stem;
  for (let copy = 2; stored.some((set) => set.name === name); copy++) name = `${stem}-${copy}`;
  return name;
}

/**
 * @param {Field} field
 * @param {Context} context
 * @returns {Promise<Control>}
 */
export async function discovery(field, { signal }) {
  /** @type {List<Job>} */
  const { items } = await json("/jobs?kind=discovery&status=succeeded", { signal });
  const options = items.map((job) =>
    h("option", { value: job.id }, [job.label, job.request.model, when(job.created_at)].filter(Boolean).join(" · ")),
  );
  const select = h("select", { required: true }, options);
  const hint = items.length === 0 && [
    "There is none yet. ",
    h("a", { href: "#/new/discovery" }, "Run a discovery first."),
  ];
  return { node: labelled(title(field), select, hint), read: () => select.value, wide: true };
}
