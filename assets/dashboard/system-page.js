// The queue, the workers and the models that they hold in memory.

import { json, request } from "./api.js";
import { announce, h, refresh } from "./dom.js";
import { bytes, capital, elapsed, shortDigest, shortId, words } from "./format.js";
import { can } from "./session.js";
import { poll } from "./timing.js";
import { action, empty, errorBox, facts, heading, jobLink, section, table } from "./widgets.js";

/** @import { Lane, System, Visit, Worker } from "./types.js" */
/** @typedef {(verb: keyof typeof CHANGES, digest: string, name: string, place: string) => HTMLElement | false} Button */

const CHANGES = {
  Pin: { method: "PUT", route: "pins", done: "is pinned" },
  Unpin: { method: "DELETE", route: "pins", done: "is unpinned" },
  Evict: { method: "DELETE", route: "resident", done: "is being evicted" },
};

/** @param {Visit} visit */
export async function systemPage({ signal }) {
  const [errors, outage] = [errorBox(), errorBox()];
  const content = h("div");

  /** @type {Button} */
  function button(verb, digest, name, place) {
    const { method, route, done } = CHANGES[verb];
    const change = async () => {
      await request(`/system/${route}/${digest}`, { method });
      announce(`${name} ${done}.`);
      await load();
    };
    const attributes = { class: "small", "aria-label": `${verb} ${name}`, "data-key": `${place}/${route}/${digest}` };
    return can(route === "pins" ? "operator" : "admin") && action(verb, errors, change, attributes);
  }

  async function load() {
    /** @type {System} */
    const system = await json("/system", { signal });
    const cards = system.workers.map((worker) => workerCard(worker, system.pinned, button));
    const held = new Set(system.workers.flatMap((worker) => worker.resident.map(({ digest }) => digest)));
    const waiting = system.pinned.filter((digest) => !held.has(digest));
    refresh(
      content,
      section("Queue", h("div", { class: "lanes" }, system.queue.map(laneCard))),
      section(
        "Workers",
        cards.length > 0
          ? h("div", { class: "stack" }, cards)
          : empty("No worker is running, so jobs wait in the queue."),
      ),
      waiting.length > 0 &&
        section(
          "Pinned, and not in memory",
          table(waiting, [
            { title: "Digest", cell: (digest) => h("code", {}, digest) },
            { title: "Actions", cell: (digest) => button("Unpin", digest, shortDigest(digest), ""), class: "actions" },
          ]),
        ),
    );
    return system;
  }

  const { version } = await load();
  poll(2, signal, outage, load);
  const top = heading("System", `Forebear ${version}. This page keeps itself up to date.`);
  return h("div", {}, top, errors.node, outage.node, content);
}

/** @param {Lane} lane */
const laneCard = ({ lane, queued, running }) =>
  h(
    "div",
    { class: "card" },
    h("h3", {}, `${capital(words(lane))} lane`),
    facts({ Running: String(running), Queued: String(queued) }),
  );

/**
 * @param {number} used
 * @param {number} total
 */
const gauge = (used, total) => [
  `${bytes(used)} of ${bytes(total)}`,
  h("meter", { max: total, value: used, "aria-hidden": "true" }),
];

/**
 * @param {Worker} worker
 * @param {string[]} pinned It changes at once, where a worker's own report lags.
 * @param {Button} button
 */
function workerCard({ id, host, device, precision, started_at, seen_at, jobs, memory, resident }, pinned, button) {
  const { device_free_bytes: free, device_total_bytes: total } = memory;
  const links = jobs.map((job) => jobLink(job, shortId(job)));
  const models = table(resident, [
    { title: "Model in memory", cell: (row) => row.model },
    { title: "Digest", cell: (row) => h("code", { title: row.digest }, shortDigest(row.digest)) },
    { title: "Pinned", cell: (row) => (pinned.includes(row.digest) ? "Yes" : "No") },
    { title: "Size", cell: (row) => bytes(row.bytes), class: "number" },
    {
      title: "Actions",
      cell: ({ digest, model }) => [
        button(pinned.includes(digest) ? "Unpin" : "Pin", digest, model, id),
        button("Evict", digest, model, id),
      ],
      class: "actions",
    },
  ]);
  return h(
    "div",
    { class: "card stack" },
    h("h3", {}, host, h("span", { class: "quiet" }, ` · ${device} · ${precision}`)),
    facts({
      Jobs: links.length > 0 ? h("div", { class: "row" }, links) : "Idle",
      "Up for": elapsed(started_at, null),
      "Last seen": `${elapsed(seen_at, null)} ago`,
      "Process memory": memory.process_bytes === null ? null : bytes(memory.process_bytes),
      "Model budget": gauge(memory.resident_bytes, memory.budget_bytes),
      "Device memory": free !== null && total !== null && gauge(total - free, total),
    }),
    resident.length > 0 ? models : h("p", { class: "quiet" }, "No model is in memory."),
  );
}
