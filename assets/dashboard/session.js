// Who is signed in. The key lasts as long as the tab.

/** @import { Key, Scope } from "./types.js" */

const STORED = "forebear.key";

/** @type {Scope[]} Each includes those before it. */
const SCOPES = ["read", "write", "admin", "operator"];

/** @type {Key | null} */
let holder = null;

/** Fires `end` when the key is forgotten. */
export const session = new EventTarget();

export const secret = () => sessionStorage.getItem(STORED);
export const currentKey = () => holder;

/** @param {Scope} scope */
export const can = (scope) => holder?.scopes.some((held) => SCOPES.indexOf(held) >= SCOPES.indexOf(scope)) ?? false;

/**
 * @param {string} text
 * @param {Key} key What the server says of it.
 */
export function begin(text, key) {
  sessionStorage.setItem(STORED, text);
  holder = key;
}

/** @param {string} [reason] Shown on the sign-in page. */
export function end(reason) {
  sessionStorage.removeItem(STORED);
  holder = null;
  session.dispatchEvent(new CustomEvent("end", { detail: reason }));
}
