// A job's report, shown in a frame where no script may run.

import { request } from "./api.js";
import { h } from "./dom.js";
import { empty, errorBox } from "./widgets.js";

/** @import { Job } from "./types.js" */

/**
 * @param {Job} job
 * @param {AbortSignal} signal
 */
export function reportFrame(job, signal) {
  const holder = h("div", { "aria-busy": "true" }, empty("Loading the report…"));
  const errors = errorBox();
  load(holder, job, signal).catch((error) => {
    holder.replaceChildren(errors.node);
    holder.ariaBusy = null;
    errors.show(error);
  });
  return holder;
}

/**
 * @param {HTMLElement} holder
 * @param {Job} job
 * @param {AbortSignal} signal
 */
async function load(holder, job, signal) {
  const page = await (await request(`/jobs/${job.id}/report`, { signal })).arrayBuffer();
  const src = URL.createObjectURL(new Blob([page], { type: "text/html;charset=utf-8" }));
  signal.addEventListener("abort", () => URL.revokeObjectURL(src));
  // The same origin lets this page measure the report. Never add allow-scripts: the report could then read the key.
  const frame = h("iframe", { src, title: "Report", sandbox: "allow-same-origin allow-downloads" });
  frame.addEventListener("load", () => {
    const root = frame.contentDocument?.documentElement;
    const fit = () => frame.style.setProperty("height", `${Math.ceil(root?.getBoundingClientRect().height ?? 0)}px`);
    if (root) {
      // A frame later, since resizing from within the observer is reported as a loop.
      const observer = new ResizeObserver(() => requestAnimationFrame(fit));
      observer.observe(root);
      signal.addEventListener("abort", () => observer.disconnect());
      fit();
    }
    holder.ariaBusy = null;
  });
  holder.replaceChildren(frame);
}
