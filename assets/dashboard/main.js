// The frame around the pages: which one the address names, and who is signed in.

import { auditPage } from "./audit-page.js";
import { h, part } from "./dom.js";
import { jobPage } from "./job-page.js";
import { jobsPage } from "./jobs-page.js";
import { libraryPage } from "./library-page.js";
import { newJobPage } from "./new-job-page.js";
import { can, currentKey, end, secret, session } from "./session.js";
import { signIn, signInPage } from "./sign-in-page.js";
import { systemPage } from "./system-page.js";
import { verdictPage } from "./verdict-page.js";
import { action, errorBox, heading } from "./widgets.js";

/** @import { Scope, Visit } from "./types.js" */
/** @typedef {(visit: Visit) => Promise<HTMLElement>} Page */

/** @type {{path: string, title: string, page: Page, item?: Page, needs?: Scope}[]} `item` serves `#/PATH/ID`. */
const SECTIONS = [
  { path: "audit", title: "Audit", page: auditPage, item: verdictPage },
  { path: "new", title: "New job", page: newJobPage, item: newJobPage, needs: "write" },
  { path: "jobs", title: "Jobs", page: jobsPage, item: jobPage },
  { path: "library", title: "Library", page: libraryPage },
  { path: "system", title: "System", page: systemPage },
];

let visit = new AbortController();

/** @param {string} [signedOutBecause] */
async function show(signedOutBecause) {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [route = "", search] = location.hash.split("?");
  const [, name, id = ""] = route.split("/");
  const path = name || "audit";
  const main = part("main");
  main.ariaBusy = "true";
  const content = await load(path, { signal, id, query: new URLSearchParams(search) }, signedOutBecause).catch(failure);
  if (signal.aborted) return;
  drawBar(path);
  main.replaceChildren(content);
  main.ariaBusy = null;
  document.title = `${main.querySelector("h1")?.textContent} · Forebear`;
  scrollTo(0, 0);
  /** @type {HTMLElement | null} */ (main.querySelector("[data-first]") ?? main.querySelector("h1"))?.focus();
}

/**
 * @param {string} path
 * @param {Visit} visit
 * @param {string} [signedOutBecause]
 */
async function load(path, visit, signedOutBecause) {
  const stored = secret();
  if (stored && !currentKey()) await signIn(stored);
  if (!currentKey()) return signInPage(() => show(), signedOutBecause);
  const section = SECTIONS.find((section) => section.path === path);
  const page = visit.id ? section?.item : section?.page;
  if (!page) return heading("No such page", "Choose a section above.");
  return page(visit);
}

/** @param {unknown} error */
function failure(error) {
  const errors = errorBox();
  errors.show(error);
  const retry = action("Try again", errors, () => show());
  return h("div", {}, heading("This page cannot be shown", null, retry), errors.node);
}

/** @param {string} current */
function drawBar(current) {
  const key = currentKey();
  const links = SECTIONS.filter(({ needs = "read" }) => can(needs)).map(({ path, title }) =>
    h("a", { href: `#/${path}`, "aria-current": path === current && "page" }, title),
  );
  part("sections").replaceChildren(...links);
  part("account").replaceChildren();
  if (!key) return;
  part("account").append(
    h("span", { class: "quiet" }, `${key.name} · ${key.project}${can("write") ? "" : " · read only"}`),
    h("button", { type: "button", class: "small", onclick: () => end() }, "Sign out"),
  );
}

// Following the link would change the route.
part("skip").addEventListener("click", (event) => {
  event.preventDefault();
  part("main").focus();
});
// A file dropped beside the drop zone would replace the dashboard.
for (const type of /** @type {const} */ (["dragover", "drop"])) {
  addEventListener(type, (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
}
session.addEventListener("end", (event) => {
  part("tray").replaceChildren();
  show(/** @type {CustomEvent} */ (event).detail);
});
addEventListener("hashchange", () => show());
show();
