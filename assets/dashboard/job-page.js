// One job: its state, its files and its report.

import { json, request } from "./api.js";
import { h, refresh } from "./dom.js";
import { download } from "./download.js";
import { elapsed, shortId, when } from "./format.js";
import { kindTitle } from "./job-kinds.js";
import { failure, follow, jobName, subject } from "./job-view.js";
import { reportFrame } from "./report-frame.js";
import { can } from "./session.js";
import { action, badge, confirmDeletion, errorBox, facts, heading, jobLink, section } from "./widgets.js";

/** @import { Job, Visit } from "./types.js" */

/** @param {Visit} visit */
export async function jobPage({ signal, id }) {
  /** @type {Job} */
  const first = await json(`/jobs/${encodeURIComponent(id)}`, { signal });
  const errors = errorBox();
  const [state, outcome, actions] = [h("div"), h("div"), h("div", { class: "row" })];
  const progress = follow(first, signal, (job) => {
    refresh(state, stateOf(job));
    if (!job.done) return;
    const succeeded = job.status === "succeeded";
    const onward = succeeded && nextStep(job);
    refresh(actions, onward, can("write") && action("Delete", errors, () => remove(job), { class: "danger" }));
    refresh(outcome, succeeded ? [downloads(job), section("Report", reportFrame(job, signal))] : failure(job));
  });
  const asked = h(
    "details",
    {},
    h("summary", {}, "Request"),
    h(
      "pre",
      {},
      JSON.stringify(first.request, (_, value) => value ?? undefined, 2),
    ),
  );
  return h(
    "div",
    {},
    heading(`${kindTitle(first.kind)}: ${jobName(first)}`, h("code", {}, first.id), actions),
    h("div", { class: "stack" }, errors.node, h("div", { class: "card stack" }, state, asked), progress, outcome),
  );
}

/** @param {Job} job */
const stateOf = (job) =>
  facts({
    Status: badge(job.status),
    Input: subject(job),
    Submitted: when(job.created_at),
    [job.done ? "Took" : "Running for"]: job.started_at && elapsed(job.started_at, job.finished_at),
    Attempts: job.attempts > 1 && String(job.attempts),
    "Result copied from": job.repeats && jobLink(job.repeats, `Job ${shortId(job.repeats)}`),
  });

/** @param {Job} job */
function nextStep({ kind, id }) {
  if (kind === "attribution") return h("a", { class: "button", href: `#/audit/${id}` }, "See the verdict");
  return kind === "model" && h("a", { class: "button", href: "#/library" }, "See the library");
}

/** @param {Job} job */
function downloads({ id, kind, artifacts }) {
  const errors = errorBox();
  /**
   * @param {string} text
   * @param {string} route
   * @param {string} name
   */
  const button = (text, route, name) =>
    action(text, errors, () => download(`/jobs/${id}/${route}`, `${kind}-${shortId(id)}-${name}`));
  const buttons = [
    button("Report (HTML)", "report", "report.html"),
    button("Result (JSON)", "result", "result.json"),
    button("Signed attestation", "attestation", "attestation.json"),
    ...artifacts.map((name) => button(name, `artifacts/${encodeURIComponent(name)}`, name)),
  ];
  return section("Downloads", h("div", { class: "stack" }, h("div", { class: "row" }, buttons), errors.node));
}

/** @param {Job} job */
async function remove(job) {
  if (!(await confirmDeletion("Delete this job?", "Its result, report and files go with it."))) return;
  await request(`/jobs/${job.id}`, { method: "DELETE" });
  location.replace("#/jobs");
}
