// The registered models, how they are related, and the uploads that take up room.

import { json, listAll, request } from "./api.js";
import { announce, h, refresh } from "./dom.js";
import { familyTree } from "./family-tree.js";
import { bytes, compact, counted, when } from "./format.js";
import { can } from "./session.js";
import { traceLibrary } from "./trace.js";
import { action, confirmDeletion, empty, errorBox, heading, section, table } from "./widgets.js";

/** @import { FamilyTree, Model, Upload, Visit } from "./types.js" */

/** @param {Visit} visit */
export async function libraryPage({ signal }) {
  const errors = errorBox();
  const content = h("div");
  const tracing = h("div", { class: "notice stack tight" });
  /** @type {string[]} */
  let references = [];

  async function load() {
    /** @type {[Model[], FamilyTree, Upload[]]} */
    const [models, tree, uploads] = await Promise.all([
      listAll("/models", signal),
      json("/family-tree", { signal }),
      listAll("/uploads", signal),
    ]);
    references = models.filter((model) => model.reference).map((model) => model.name);
    trace.hidden = !can("write") || references.length < 2;
    const spare = uploads.filter((upload) => !models.some((model) => model.source === upload.model));
    refresh(
      content,
      references.length === 0
        ? empty("The library is empty. Add the models that a suspect might have come from.")
        : section("Family tree", familyTree(tree)),
      models.length > 0 && section("Registered models", modelTable(models)),
      spare.length > 0 &&
        section(
          "Uploads",
          h("p", { class: "quiet" }, "Checkpoints that were sent for a job. They take up room until they are deleted."),
          uploadTable(spare),
        ),
    );
  }

  /**
   * @param {string} path
   * @param {string} name
   * @param {string} consequence
   */
  function deleteButton(path, name, consequence) {
    const remove = async () => {
      if (!(await confirmDeletion(`Delete ${name}?`, consequence))) return;
      await request(path, { method: "DELETE" });
      await load();
      announce(`${name} is deleted.`);
    };
    const attributes = { class: "small", "aria-label": `Delete ${name}`, "data-key": path };
    return can("write") && action("Delete", errors, remove, attributes);
  }

  const modelGoes = "With its last name go its fingerprint and any uploaded files. Earlier results stay whole.";
  /** @param {Model[]} models */
  const modelTable = (models) =>
    table(models, [
      { title: "Name", cell: ({ name, source }) => [name, source !== name && h("p", { class: "hint" }, source)] },
      { title: "Reference", cell: (model) => (model.reference ? "Yes" : "No") },
      { title: "Family", cell: (model) => model.family },
      { title: "Licence", cell: (model) => model.card.license ?? h("span", { class: "quiet" }, "Not declared") },
      { title: "Precision", cell: (model) => model.precision },
      { title: "Parameters", cell: (model) => compact(model.parameters), class: "number" },
      { title: "Actions", cell: ({ id, name }) => deleteButton(`/models/${id}`, name, modelGoes), class: "actions" },
    ]);

  const uploadGoes = "Its files are removed from the server. Earlier results stay whole.";
  /** @param {Upload[]} uploads */
  const uploadTable = (uploads) =>
    table(uploads, [
      { title: "Name", cell: (upload) => upload.model },
      { title: "Uploaded", cell: (upload) => when(upload.created_at) },
      { title: "Holds", cell: (upload) => counted(upload.files.length, "file") },
      { title: "Size", cell: ({ files }) => bytes(files.reduce((sum, file) => sum + file.size, 0)), class: "number" },
      {
        title: "Actions",
        cell: ({ id, model }) => deleteButton(`/uploads/${id}`, model, uploadGoes),
        class: "actions",
      },
    ]);

  const trace = action("Trace the library", errors, () => traceLibrary(references, tracing, signal).then(load));
  await load();
  const add = can("write") && h("a", { class: "button primary", href: "#/new/model" }, "Add a reference");
  return h(
    "div",
    {},
    heading("Library", "The models that audits compare with.", trace, add),
    errors.node,
    tracing,
    content,
  );
}
