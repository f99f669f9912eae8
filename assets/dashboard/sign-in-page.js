// Asking for a key, and checking it.

import { ApiError, json } from "./api.js";
import { h } from "./dom.js";
import { labelled } from "./fields.js";
import { begin, end, secret } from "./session.js";
import { errorBox, heading, perform } from "./widgets.js";

const REFUSED = "The server does not accept this key. It may be mistyped, expired or revoked.";

/** @param {string} key */
export async function signIn(key) {
  // Anything else cannot be put in a header.
  if (!/^[ -~]+$/.test(key)) throw new Error(REFUSED);
  try {
    begin(key, await json("/key", { key }));
  } catch (error) {
    if (!(error instanceof ApiError && error.status === 401)) throw error;
    if (secret()) end(REFUSED);
    throw new Error(REFUSED);
  }
}

/**
 * @param {() => unknown} onward
 * @param {string} [reason] Why the last session ended.
 */
export function signInPage(onward, reason) {
  const errors = errorBox();
  if (reason) errors.show(reason);
  const input = h("input", { type: "password", required: true, "data-first": true, autocomplete: "off" });
  const hint = ["On the server, ", h("code", {}, "forebear key"), " prints one. It is kept until this tab closes."];
  const button = h("button", { class: "primary" }, "Sign in");
  const form = h("form", { class: "card stack" }, labelled("API key", input, hint), errors.node, button);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    perform(button, errors, () => signIn(input.value.trim()).then(onward));
  });
  return h("div", { class: "sign-in" }, heading("Sign in", "Find out which model a checkpoint came from."), form);
}
