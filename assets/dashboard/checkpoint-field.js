// A model given as files from this computer, or else by name.

import { h, refresh } from "./dom.js";
import { bytes, counted } from "./format.js";
import { model } from "./model-fields.js";
import { chosen, dropped, modelFiles } from "./model-files.js";
import { errorBox } from "./widgets.js";

/** @import { Context, Control } from "./fields.js" */
/** @import { Field } from "./job-kinds.js" */
/** @import { Found } from "./model-files.js" */
/** @import { Parcel } from "./upload.js" */

/**
 * Reads as a name or as a `Parcel`, whichever was given last.
 * @param {Field} field
 * @param {Context} context
 * @returns {Control}
 */
export function checkpoint(field, context) {
  /** @type {Parcel | null} */
  let parcel = null;
  const errors = errorBox();
  const summary = h("div", { role: "status" });
  const hint = "Such as HuggingFaceTB/SmolLM2-135M, a registered name, or file:PATH on the server.";
  const named = model({ ...field, label: "Or type a Hub id or a model's name", hint }, context);
  const nameInput = /** @type {HTMLInputElement} */ (named.node.querySelector("input"));
  nameInput.required = false;
  nameInput.addEventListener("input", () => hold(null));

  /** @param {Parcel | null} next */
  function hold(next, offered = 0) {
    parcel = next;
    errors.clear();
    if (next) nameInput.value = "";
    zone.classList.toggle("filled", next !== null);
    const title = next?.name ?? "Drop a model's folder here";
    const detail = next ? contents(next, offered) : "A GGUF, tar or zip file will do too.";
    refresh(summary, h("strong", {}, title), h("p", { class: "quiet" }, detail));
  }

  /** @param {Found[] | Promise<Found[]>} offer */
  async function take(offer) {
    try {
      const found = await offer;
      hold(modelFiles(found), found.length);
    } catch (error) {
      hold(null);
      errors.show(error);
    }
  }

  /**
   * @param {string} text
   * @param {boolean} isFolder
   */
  function picker(text, isFolder) {
    const input = h("input", { type: "file", hidden: true, multiple: true, webkitdirectory: isFolder });
    input.addEventListener("change", () => {
      take(chosen(input.files ?? []));
      // Otherwise choosing the same folder again would go unnoticed.
      input.value = "";
    });
    return [h("button", { type: "button", onclick: () => input.click() }, text), input];
  }

  const buttons = h("div", { class: "row" }, picker("Choose a folder", true), picker("Choose files", false));
  const zone = h("div", { class: "drop" }, summary, buttons);
  zone.addEventListener("dragover", () => zone.classList.add("over"));
  zone.addEventListener("dragleave", () => zone.classList.remove("over"));
  zone.addEventListener("drop", (event) => {
    zone.classList.remove("over");
    if (event.dataTransfer) take(dropped(event.dataTransfer));
  });
  hold(null);

  const read = () => {
    const value = parcel ?? named.read();
    if (value) return value;
    nameInput.focus();
    throw new Error("Choose a model's files, or type its name.");
  };
  const body = h("div", { class: "stack" }, zone, errors.node, named.node);
  return { node: h("fieldset", {}, h("legend", {}, field.label), body), read, wide: true };
}

/**
 * @param {Parcel} parcel
 * @param {number} offered
 */
function contents({ files }, offered) {
  const size = files.reduce((sum, file) => sum + file.size, 0);
  const rest = offered > files.length ? ` ${counted(offered - files.length, "other file")} will not be sent.` : "";
  return `${counted(files.length, "file")}, ${bytes(size)}.${rest}`;
}
