// The small pieces that pages share.

import { h, newId, part } from "./dom.js";
import { capital, words } from "./format.js";
import { isAbort } from "./timing.js";

/** @import { Attributes, Child } from "./dom.js" */
/** @typedef {ReturnType<typeof errorBox>} ErrorBox */

/**
 * @param {string} title
 * @param {Child} lead
 * @param {(Child | Child[])[]} actions
 */
export const heading = (title, lead, ...actions) =>
  h(
    "div",
    { class: "heading" },
    h("div", {}, h("h1", { tabindex: -1 }, title), lead && h("p", { class: "quiet" }, lead)),
    h("div", { class: "row" }, ...actions),
  );

/**
 * @param {string} title
 * @param {(Child | Child[])[]} children
 */
export const section = (title, ...children) => h("section", {}, h("h2", {}, title), ...children);

/** @param {(Child | Child[])[]} children */
export const empty = (...children) => h("p", { class: "empty" }, ...children);

/** @param {string} state A verdict or a status. The word is always there, so colour is never the only sign. */
export const badge = (state) => h("span", { class: "badge", "data-state": state }, capital(words(state)));

/**
 * @param {string} id
 * @param {string} text
 */
export const jobLink = (id, text) => h("a", { href: `#/jobs/${id}`, "data-key": id }, text);

/** @param {Record<string, Child | Child[]>} entries Those with no value are left out. */
export const facts = (entries) =>
  h(
    "dl",
    { class: "facts" },
    Object.entries(entries).map(([term, value]) => value && h("div", {}, h("dt", {}, term), h("dd", {}, value))),
  );

/**
 * On a narrow screen each row becomes a block, and `data-label` names its cells.
 * @template T
 * @param {T[]} rows
 * @param {{title: string, cell(row: T): Child | Child[], class?: string}[]} columns
 */
export function table(rows, columns) {
  const titles = columns.map((column) => h("th", { scope: "col", class: column.class }, h("span", {}, column.title)));
  /** @param {T} row */
  const cells = (row) =>
    columns.map((column) =>
      h("td", { class: column.class, "data-label": column.title }, h("div", {}, column.cell(row))),
    );
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body));
}

/**
 * A message that stays in the tray until it is dismissed.
 * @param {Child[]} content
 */
export function notify(...content) {
  const dismiss = h("button", { type: "button", class: "small" }, "Dismiss");
  const card = h("div", { class: "row spread", role: "status" }, h("span", {}, content), dismiss);
  for (const control of card.querySelectorAll("a, button")) control.addEventListener("click", () => card.remove());
  part("tray").append(card);
}

/** Where errors show. It takes no room while it is empty. */
export function errorBox() {
  const node = h("p", { class: "error", role: "alert" });
  return {
    node,
    clear: () => node.replaceChildren(),
    /** @param {unknown} error */
    show(error) {
      if (isAbort(error)) return;
      const message = error instanceof Error ? error.message : String(error);
      if (node.textContent !== message) node.textContent = message;
    },
  };
}

/**
 * Runs what a button asks for, once at a time. `disabled` would take the focus from it.
 * @param {HTMLElement} control
 * @param {ErrorBox} errors
 * @param {() => unknown} task
 */
export async function perform(control, errors, task) {
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  errors.clear();
  try {
    await task();
  } catch (error) {
    errors.show(error);
    const message = errors.node.textContent;
    // The reader may have moved to another page meanwhile.
    if (message && !errors.node.isConnected) notify(message);
    else if (message) errors.node.scrollIntoView({ block: "nearest" });
  } finally {
    control.ariaDisabled = null;
  }
}

/**
 * @param {string} text
 * @param {ErrorBox} errors
 * @param {() => unknown} task
 * @param {Attributes} attributes
 */
export function action(text, errors, task, attributes = {}) {
  const button = h("button", { type: "button", "data-key": text, ...attributes }, text);
  button.addEventListener("click", () => perform(button, errors, task));
  return button;
}

/**
 * Asks before something that cannot be undone.
 * @param {string} question
 * @param {string} consequence
 * @returns {Promise<boolean>}
 */
export function confirmDeletion(question, consequence) {
  const id = newId();
  const dialog = h("dialog", { "aria-labelledby": id }, h("h2", { id }, question), h("p", {}, consequence));
  const keep = h("button", { type: "button", onclick: () => dialog.close() }, "Keep it");
  const remove = h("button", { type: "button", class: "danger", onclick: () => dialog.close("yes") }, "Delete");
  dialog.append(h("div", { class: "row end" }, keep, remove));
  part("main").append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
