// The list of jobs. Its filters and page are in the address, so that Back returns to them.

import { json, request } from "./api.js";
import { announce, h, refresh } from "./dom.js";
import { save } from "./download.js";
import { labelled } from "./fields.js";
import { capital, counted, elapsed, when } from "./format.js";
import { KINDS, kindTitle } from "./job-kinds.js";
import { jobName, status, subject } from "./job-view.js";
import { can } from "./session.js";
import { poll } from "./timing.js";
import { action, empty, errorBox, heading, jobLink, table } from "./widgets.js";

/** @import { Job, List, Visit } from "./types.js" */

const PAGE_SIZE = "25";
const FILTERS = ["kind", "status", "label"];
const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

/** @param {Visit} visit */
export async function jobsPage({ signal, query }) {
  let filters = Object.fromEntries([...query].filter(([name]) => FILTERS.includes(name)));
  // Cursors only lead onward, so the way back is kept.
  let cursors = query.getAll("cursor");
  const [errors, outage] = [errorBox(), errorBox()];
  const list = h("div", { class: "stack" });
  let older = "";
  // A slow answer must not overwrite a newer one.
  let latest = 0;

  async function load() {
    const turn = ++latest;
    const cursor = cursors.at(-1);
    const search = new URLSearchParams({ ...filters, limit: PAGE_SIZE, ...(cursor && { cursor }) });
    /** @type {List<Job>} */
    const { items, next_cursor: next } = await json(`/jobs?${search}`, { signal });
    if (turn !== latest) return items;
    const pager = h(
      "nav",
      { class: "row end", "aria-label": "Pages" },
      h("span", { class: "quiet" }, `Page ${cursors.length + 1}`),
      action("Newer", errors, () => go(filters, cursors.slice(0, -1)), { disabled: !cursor }),
      action("Older", errors, () => go(filters, [...cursors, older]), { disabled: !next }),
    );
    older = next ?? "";
    const none = Object.keys(filters).length > 0 ? "No job matches these filters." : "There are no jobs here.";
    refresh(list, items.length > 0 ? jobTable(items) : empty(none), (cursor || next) && pager);
    return items;
  }

  /**
   * @param {Record<string, string>} newFilters
   * @param {string[]} newCursors
   */
  async function go(newFilters, newCursors) {
    [filters, cursors] = [newFilters, newCursors];
    const search = new URLSearchParams([...Object.entries(filters), ...cursors.map((cursor) => ["cursor", cursor])]);
    history.replaceState(null, "", search.size > 0 ? `#/jobs?${search}` : "#/jobs");
    announce(`${counted((await load()).length, "job")} on page ${cursors.length + 1}.`);
  }

  await load();
  poll(3, signal, outage, load);
  const top = heading(
    "Jobs",
    "Newest first. The list keeps itself up to date.",
    action("Download CSV", errors, () => saveCsv(filters)),
    can("write") && h("a", { class: "button primary", href: "#/new" }, "New job"),
  );
  const form = filterForm(filters, (chosen) => go(chosen, []).then(errors.clear, errors.show));
  return h("div", {}, top, h("div", { class: "stack" }, form, errors.node, outage.node, list));
}

/**
 * @param {Record<string, string>} initial
 * @param {(filters: Record<string, string>) => void} onChange
 */
function filterForm(initial, onChange) {
  /**
   * @param {string} name
   * @param {string[]} values
   * @param {(value: string) => string} text
   */
  const select = (name, values, text) => {
    const options = values.map((value) => h("option", { value, selected: value === initial[name] }, text(value)));
    return h("select", { name }, h("option", { value: "" }, "Any"), options);
  };
  /** @param {Event} event */
  const apply = (event) => {
    event.preventDefault();
    const entries = [...new FormData(form)].map(([name, value]) => [name, String(value)]);
    onChange(Object.fromEntries(entries.filter(([, value]) => value)));
  };
  const label = { type: "search", name: "label", value: initial.label, maxlength: 200, placeholder: "The whole label" };
  const form = h(
    "form",
    { class: "filters", role: "search", onchange: apply, onsubmit: apply },
    labelled("Kind", select("kind", Object.keys(KINDS), kindTitle)),
    labelled("Status", select("status", STATUSES, capital)),
    labelled("Label", h("input", label)),
  );
  return form;
}

/** @param {Job[]} jobs */
const jobTable = (jobs) =>
  table(jobs, [
    {
      title: "Job",
      cell: (job) => [jobLink(job.id, jobName(job)), job.label && h("p", { class: "hint" }, subject(job))],
    },
    { title: "Kind", cell: (job) => kindTitle(job.kind) },
    { title: "Status", cell: status },
    { title: "Submitted", cell: (job) => when(job.created_at) },
    { title: "Took", cell: (job) => job.started_at && elapsed(job.started_at, job.finished_at), class: "number" },
  ]);

/** @param {Record<string, string>} filters Every job that matches them is saved, not only the page shown. */
async function saveCsv(filters) {
  const search = new URLSearchParams({ ...filters, format: "csv", limit: "1000" });
  const pages = [];
  for (;;) {
    const response = await request(`/jobs?${search}`);
    const text = await response.text();
    pages.push(search.has("cursor") ? text.slice(text.indexOf("\n") + 1) : text);
    const next = response.headers.get("Next-Cursor");
    if (!next) return save(new Blob(pages, { type: "text/csv" }), "jobs.csv");
    search.set("cursor", next);
  }
}
