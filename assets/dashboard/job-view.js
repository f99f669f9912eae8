// What the pages show of any job, and following one until it is done.

import { json, request } from "./api.js";
import { announce, h, refresh } from "./dom.js";
import { capital, percent, sentence, shortId, words } from "./format.js";
import { can } from "./session.js";
import { poll } from "./timing.js";
import { action, badge, empty, errorBox } from "./widgets.js";

/** @import { Job } from "./types.js" */

/** @param {Job} job What it works on. */
export function subject({ request }) {
  const { suspect, name, source, model, models, discovery } = request;
  if (Array.isArray(models)) return models.join(", ");
  return String(suspect ?? name ?? source ?? model ?? `Discovery ${shortId(String(discovery))}`);
}

/** @param {Job} job */
export const jobName = (job) => job.label ?? subject(job);

/** @param {Job} job */
export const status = (job) => [
  badge(job.status),
  job.status === "running" && h("span", { class: "quiet" }, ` ${percent(job.progress.fraction)}`),
];

/** @param {Job} job One that ended without a result. */
export const failure = ({ status, error }) =>
  status === "failed" && error
    ? h(
        "div",
        { class: "error" },
        h("strong", {}, "The job failed. "),
        sentence(error.detail),
        " ",
        h("code", {}, error.code),
      )
    : empty("The job was cancelled, so it has no result.");

/**
 * Shows a job's progress until it is done, and then hides.
 * @param {Job} first
 * @param {AbortSignal} signal
 * @param {(job: Job) => void} onChange Called at once, and last with the finished job.
 */
export function follow(first, signal, onChange) {
  const path = `/jobs/${first.id}`;
  const [errors, outage] = [errorBox(), errorBox()];
  const live = h("div", { class: "stack tight" });
  const cancel = can("write") && action("Cancel the job", errors, () => request(`${path}/cancel`, { method: "POST" }));
  const node = h("div", { class: "card stack" }, live, outage.node, errors.node, cancel);

  /** @param {Job} job */
  function show(job) {
    const { phase, fraction } = job.progress;
    const doing = job.status === "queued" ? "Waiting for a worker" : capital(words(phase));
    const line = h("div", { class: "row spread" }, h("strong", {}, doing), h("span", {}, percent(fraction)));
    refresh(live, line, h("progress", { value: fraction, "aria-label": "Progress of the job" }));
    // In quarters, so that a screen reader is not flooded.
    if (!job.done) announce(`${doing}, ${percent(Math.floor(fraction * 4) / 4)}.`);
    else if (!first.done) announce(job.status === "cancelled" ? "The job was cancelled." : `The job ${job.status}.`);
    if (job.done && node.contains(document.activeElement)) document.querySelector("h1")?.focus();
    node.hidden = job.done;
    onChange(job);
    return job.done;
  }

  // The server answers early if the job ends.
  const next = async () => show(await json(path, { signal, headers: { Prefer: "wait=1" } }));
  if (!show(first)) poll(0.1, signal, outage, next);
  return node;
}
