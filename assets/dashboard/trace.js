// Measuring the family tree: a quick audit of each reference against the others.

import { json, submit } from "./api.js";
import { announce, h, refresh } from "./dom.js";
import { counted } from "./format.js";
import { sleep } from "./timing.js";

/** @import { Job } from "./types.js" */

const LABEL = "library trace";

/**
 * @param {string[]} references
 * @param {HTMLElement} region Where the progress shows.
 * @param {AbortSignal} signal It ends the watching only: every job is still submitted.
 */
export async function traceLibrary(references, region, signal) {
  const seeJobs = () => h("a", { href: `#/jobs?${new URLSearchParams({ label: LABEL })}` }, "See the jobs");
  /**
   * @param {string} message
   * @param {number} [done]
   */
  const show = (message, done) => {
    const bar = done !== undefined && h("progress", { max: references.length, value: done, "aria-label": "Tracing" });
    refresh(region, h("p", {}, `${message} `, seeJobs()), bar);
    announce(message);
  };

  /** @type {Job[]} */
  const jobs = [];
  let failed = 0;
  try {
    show("Submitting a quick audit of each reference against the others.", 0);
    for (const suspect of references) {
      const against = references.filter((name) => name !== suspect);
      jobs.push(await submit("/attributions", { suspect, against, depth: "quick", label: LABEL }));
    }
    for (const [done, job] of jobs.entries()) {
      show(`Traced ${done} of ${counted(jobs.length, "reference")}.`, done);
      if ((await finished(job, signal)).status !== "succeeded") failed++;
    }
  } catch (error) {
    show(`${jobs.length} of ${counted(references.length, "audit")} could be submitted.`);
    throw error;
  }
  show(`Traced ${counted(jobs.length - failed, "reference")}.${failed > 0 ? ` ${failed} could not be traced.` : ""}`);
}

/**
 * @param {Job} job
 * @param {AbortSignal} signal
 */
async function finished(job, signal) {
  let latest = job;
  while (!latest.done) {
    latest = await json(`/jobs/${job.id}`, { signal, headers: { Prefer: "wait=30" } });
    // A server that is stopping answers at once.
    if (!latest.done) await sleep(1, signal);
  }
  return latest;
}
