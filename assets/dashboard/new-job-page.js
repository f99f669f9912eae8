// Starting a job of any kind but an audit, which has the home page.

import { listAll } from "./api.js";
import { h } from "./dom.js";
import { jobForm } from "./job-form.js";
import { KINDS } from "./job-kinds.js";
import { heading } from "./widgets.js";

/** @import { Visit } from "./types.js" */

/** @param {Visit} visit */
export async function newJobPage({ signal, id }) {
  const current = id || "discovery";
  const kind = KINDS[current];
  const tabs = Object.entries(KINDS)
    .filter(([name]) => name !== "attribution")
    .map(([name, { title }]) => h("a", { href: `#/new/${name}`, "aria-current": name === current && "page" }, title));
  return h(
    "div",
    { class: "narrow" },
    h("nav", { class: "tabs", "aria-label": "Kinds of job" }, tabs),
    heading(`New ${kind?.title.toLowerCase() ?? "job"}`, kind?.purpose),
    await jobForm(current, { signal, models: await listAll("/models", signal) }),
  );
}
