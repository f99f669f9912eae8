// Waiting and repeating, for only as long as the reader stays on a page.

/**
 * @param {number} seconds
 * @param {AbortSignal} [signal]
 * @returns {Promise<void>}
 */
export function sleep(seconds, signal) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const stop = () => reject(signal?.reason);
    signal?.addEventListener("abort", stop, { once: true });
    setTimeout(() => {
      signal?.removeEventListener("abort", stop);
      resolve();
    }, seconds * 1000);
  });
}

/** @param {unknown} error */
export const isAbort = (error) => error instanceof DOMException && error.name === "AbortError";

const LEAST_PAUSE_AFTER_ERROR = 3;

/**
 * Runs `step` every so often while the tab is visible, until it answers true.
 * @param {number} seconds
 * @param {AbortSignal} signal
 * @param {{show(error: unknown): void, clear(): void}} errors
 * @param {() => Promise<unknown>} step
 */
export async function poll(seconds, signal, errors, step) {
  let pause = seconds;
  while (!signal.aborted) {
    try {
      await sleep(pause, signal);
      if (document.hidden) continue;
      const done = await step();
      errors.clear();
      if (done === true) return;
      pause = seconds;
    } catch (error) {
      errors.show(error);
      const { status = 0, retryAfter = 0 } = /** @type {{status?: number, retryAfter?: number}} */ (error);
      if (status >= 400 && status < 500 && status !== 429) return;
      pause = Math.max(LEAST_PAUSE_AFTER_ERROR, retryAfter);
    }
  }
}
