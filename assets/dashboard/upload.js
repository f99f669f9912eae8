// Sending files. Progress shows in the tray, so that a long upload outlives the page that started it.

import { json, once } from "./api.js";
import { announce, h, part } from "./dom.js";
import { bytes, percent } from "./format.js";
import { session } from "./session.js";

/** @typedef {{name: string, files: File[]}} Parcel Files that belong together, under the name that the reader knows. */

/**
 * @template T
 * @param {string} path
 * @param {Parcel} parcel
 * @param {Record<string, unknown>} options Sent as form fields.
 * @returns {Promise<T>}
 */
export async function upload(path, { name, files }, options = {}) {
  const body = new FormData();
  for (const [option, value] of Object.entries(options)) {
    for (const item of [value ?? []].flat()) body.append(option, String(item));
  }
  for (const file of files) body.append("file", file, file.name);

  const life = new AbortController();
  const { signal } = life;
  const stop = () => life.abort();
  session.addEventListener("end", stop, { signal });
  addEventListener("beforeunload", (event) => event.preventDefault(), { signal });

  const bar = h("progress", { "aria-label": `Upload of ${name}` });
  const sent = h("span", { class: "quiet" }, "Starting");
  const cancel = h("button", { type: "button", class: "small", onclick: stop }, "Cancel the upload");
  const card = h("div", {}, h("strong", {}, `Uploading ${name}`), bar, h("div", { class: "row spread" }, sent, cancel));
  part("tray").append(card);

  /** @param {ProgressEvent} event */
  const show = ({ loaded, total }) => {
    bar.value = loaded / total;
    sent.textContent = loaded < total ? `${bytes(loaded)} of ${bytes(total)}` : "Storing the files";
    announce(`${percent(Math.floor(bar.value * 4) / 4)} of ${name} is uploaded.`);
  };
  try {
    return await json(path, { method: "POST", body, headers: once(), signal, transport: withProgress(show) });
  } finally {
    card.remove();
    stop();
  }
}

/**
 * Stands in for `fetch`, which does not tell how much of a body has gone.
 * @param {(event: ProgressEvent) => void} onProgress
 * @returns {(url: string, init: RequestInit) => Promise<Response>}
 */
function withProgress(onProgress) {
  return (url, { headers, body, signal }) =>
    new Promise((resolve, reject) => {
      const xhr = new XMLHttpRequest();
      xhr.open("POST", url);
      for (const [name, value] of new Headers(headers)) xhr.setRequestHeader(name, value);
      xhr.upload.onprogress = onProgress;
      xhr.onload = () => {
        const headers = { "Retry-After": xhr.getResponseHeader("Retry-After") ?? "" };
        resolve(new Response(xhr.responseText, { status: xhr.status, headers }));
      };
      xhr.onerror = () => reject(new Error("The upload broke off: the connection was lost, or a file cannot be read."));
      xhr.onabort = () => reject(signal?.reason);
      signal?.addEventListener("abort", () => xhr.abort());
      xhr.send(/** @type {FormData} */ (body));
    });
}
