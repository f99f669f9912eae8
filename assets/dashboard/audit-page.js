// The home page: start an audit, or return to a recent one.

import { json, listAll } from "./api.js";
import { h } from "./dom.js";
import { when } from "./format.js";
import { jobForm } from "./job-form.js";
import { KINDS } from "./job-kinds.js";
import { jobName, status } from "./job-view.js";
import { can } from "./session.js";
import { heading, section } from "./widgets.js";

/** @import { Job, List, Model, Visit } from "./types.js" */

/** @param {Visit} visit */
export async function auditPage({ signal }) {
  /** @type {[Model[], List<Job>]} */
  const [models, recent] = await Promise.all([
    listAll("/models", signal),
    json("/jobs?kind=attribution&limit=6", { signal }),
  ]);
  const form = await jobForm("attribution", { signal, models });
  return h(
    "div",
    {},
    heading("Audit a model", KINDS.attribution?.purpose),
    !models.some((model) => model.reference) && emptyLibrary(),
    h("div", { class: "with-side" }, form, recent.items.length > 0 && recentAudits(recent.items)),
  );
}

const emptyLibrary = () =>
  h(
    "div",
    { class: "notice row spread" },
    h(
      "p",
      {},
      h("strong", {}, "The library is empty. "),
      "An audit needs references: the models that might be the parent.",
    ),
    can("write") && h("a", { class: "button primary", href: "#/new/model" }, "Add a reference"),
  );

/** @param {Job[]} jobs */
function recentAudits(jobs) {
  const items = jobs.map((job) =>
    h(
      "li",
      {},
      h("a", { href: `#/audit/${job.id}` }, jobName(job)),
      h("div", { class: "row quiet" }, when(job.created_at), job.status !== "succeeded" && status(job)),
    ),
  );
  const all = h("a", { href: "#/jobs?kind=attribution" }, "All audits");
  return section("Recent audits", h("ul", { class: "ruled" }, items, h("li", {}, all)));
}
