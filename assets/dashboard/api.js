// Requests to /v1: the key, problem JSON, and patience with a busy server.

import { h, part } from "./dom.js";
import { sentence } from "./format.js";
import { end, secret } from "./session.js";
import { sleep } from "./timing.js";

/** @import { List } from "./types.js" */

/**
 * @typedef {object} Options
 * @property {string} [method]
 * @property {BodyInit} [body]
 * @property {Record<string, string>} [headers]
 * @property {AbortSignal} [signal]
 * @property {string} [key] One to try, in place of the session's.
 * @property {(url: string, init: RequestInit) => Promise<Response>} [transport]
 */

const RETRIES = 3;
/** In seconds. A longer wait is the reader's to choose. */
const LONGEST_WAIT = 30;

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status
   * @param {number} retryAfter In seconds.
   */
  constructor(message, status, retryAfter = 0) {
    super(message);
    this.status = status;
    this.retryAfter = retryAfter;
  }
}

/**
 * A successful response, or else an error that can be shown.
 * @param {string} path
 * @param {Options} options
 */
export async function request(path, { key, transport = fetch, ...init } = {}) {
  const headers = { ...init.headers, Authorization: `Bearer ${key ?? secret()}` };
  for (let attempt = 0; ; attempt++) {
    const response = await transport(`/v1${path}`, { ...init, headers }).catch((error) => {
      throw error instanceof TypeError ? new ApiError("The server cannot be reached.", 0) : error;
    });
    if (response.ok) return response;
    const error = await problem(response);
    if (error.status === 401 && !key) end("The key is no longer valid. Sign in again.");
    if (!error.retryAfter || error.retryAfter > LONGEST_WAIT || attempt === RETRIES) throw error;
    const notice = h("p", { role: "status" }, error.message.replace("Try again", "Trying again"));
    part("tray").append(notice);
    await sleep(error.retryAfter, init.signal).finally(() => notice.remove());
  }
}

/** @param {Response} response */
async function problem(response) {
  const { status } = response;
  // A proxy in between answers in its own way.
  const body = await response.json().catch(() => null);
  const detail = sentence(typeof body?.detail === "string" ? body.detail : `the server answered with status ${status}`);
  const header = response.headers.get("Retry-After");
  if (!header || (status !== 429 && status !== 503)) return new ApiError(detail, status);
  const asked = /^\d+$/.test(header) ? Number(header) : (Date.parse(header) - Date.now()) / 1000;
  const seconds = Math.max(1, Math.ceil(asked) || 1);
  return new ApiError(`${detail} Try again in ${seconds} s.`, status, seconds);
}

/**
 * @template T
 * @param {string} path
 * @param {Options} [options]
 * @returns {Promise<T>}
 */
export const json = async (path, options) => (await request(path, options)).json();

/**
 * Every page of a list.
 * @template T
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {Promise<T[]>}
 */
export async function listAll(path, signal) {
  const items = [];
  const query = new URLSearchParams({ limit: "1000" });
  for (;;) {
    /** @type {List<T>} */
    const page = await json(`${path}?${query}`, { signal });
    items.push(...page.items);
    if (!page.next_cursor) return items;
    query.set("cursor", page.next_cursor);
  }
}

/** Makes a retried submission give one job. `randomUUID` is missing where the page comes over plain HTTP. */
export const once = () => ({ "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") });

/**
 * @template T
 * @param {string} path
 * @param {object} body
 * @returns {Promise<T>}
 */
export const submit = (path, body) =>
  json(path, {
    method: "POST",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json", ...once() },
  });
