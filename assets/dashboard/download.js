// Saving files. A plain link cannot carry the key, so each is fetched first.

import { request } from "./api.js";
import { h } from "./dom.js";

/**
 * @param {Blob} blob
 * @param {string} name
 */
export function save(blob, name) {
  const url = URL.createObjectURL(blob);
  h("a", { href: url, download: name }).click();
  // The browser reads the address some time after the click.
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/**
 * @param {string} path
 * @param {string} name
 */
export async function download(path, name) {
  save(await (await request(path)).blob(), name);
}
