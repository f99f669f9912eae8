// One audit: its progress, and then its verdict.

import { json } from "./api.js";
import { announce, h } from "./dom.js";
import { when } from "./format.js";
import { failure, follow, jobName, subject } from "./job-view.js";
import { finding, verdict } from "./verdict.js";
import { heading } from "./widgets.js";

/** @import { Attribution, Job, Visit } from "./types.js" */

/** @param {Visit} visit */
export async function verdictPage({ signal, id }) {
  /** @type {Job} */
  const first = await json(`/jobs/${encodeURIComponent(id)}`, { signal });
  if (first.kind !== "attribution") throw new Error("This job is not an audit.");
  const outcome = h("div");
  const toJob = h("a", { class: "button", href: `#/jobs/${first.id}` }, "Job details");
  const progress = follow(first, signal, (job) => {
    if (!job.done) return;
    const result = /** @type {Attribution | null} */ (job.result);
    outcome.replaceChildren(result ? verdict(result) : failure(job));
    if (!result) return;
    toJob.textContent = "Full report";
    toJob.classList.add("primary");
    if (!first.done) announce(finding(result));
  });
  const top = heading(
    `Audit: ${jobName(first)}`,
    [first.label && subject(first), `${first.request.depth} depth`, when(first.created_at)].filter(Boolean).join(" · "),
    h("a", { class: "button", href: "#/audit" }, "Another audit"),
    toJob,
  );
  return h("div", {}, top, progress, outcome);
}
