// The library as a family tree. Nested lists need no layout code, fit a narrow screen and can be read aloud.

import { h } from "./dom.js";
import { compact, words } from "./format.js";

/** @import { FamilyTree, Link } from "./types.js" */

/**
 * @param {Link[]} links
 * @param {"parent" | "child"} end
 */
function groupBy(links, end) {
  /** @type {Map<string, Link[]>} */
  const groups = new Map();
  for (const link of links) groups.set(link[end], [...(groups.get(link[end]) ?? []), link]);
  return groups;
}

/** @param {FamilyTree} tree */
export function familyTree({ models, links }) {
  const byName = new Map(models.map((model) => [model.name, model]));
  const [below, above] = [groupBy(links, "parent"), groupBy(links, "child")];
  const drawn = new Set();

  /** @param {string} name */
  function describe(name) {
    const model = byName.get(name);
    if (!model) return "Not in the library";
    return [model.family, `${compact(model.parameters)} parameters`, model.license].filter(Boolean).join(" · ");
  }

  /**
   * A merge stands under each of its parents, and its own children under the first of them only.
   * @param {string} name
   * @param {Link[]} toParent
   * @returns {HTMLElement}
   */
  function branch(name, toParent = []) {
    const isRepeat = drawn.has(name);
    drawn.add(name);
    const otherParents = new Set(above.get(name)?.map((link) => link.parent));
    otherParents.delete(toParent[0]?.parent ?? "");
    const card = h(
      "div",
      { class: "relative" },
      h("strong", {}, name),
      h("p", { class: "hint" }, isRepeat ? "Shown earlier, under another parent" : describe(name)),
      toParent.map(evidence),
      otherParents.size > 0 && h("p", { class: "hint" }, `Also linked to ${[...otherParents].join(", ")}`),
    );
    const children = isRepeat ? [] : [...groupBy(below.get(name) ?? [], "child")];
    // Measured children come first, so that the trunk is solid for just as far as it leads to one.
    children.sort(([, a], [, b]) => Number(isMeasured(b)) - Number(isMeasured(a)));
    const twigs = children.map(([child, links]) => branch(child, links));
    const style = toParent.length > 0 && (isMeasured(toParent) ? "measured" : "declared");
    return h("li", { class: style }, card, twigs.length > 0 && h("ul", {}, twigs));
  }

  const roots = [...new Set([...byName.keys(), ...below.keys()])].filter((name) => !above.has(name));
  roots.sort((a, b) => a.localeCompare(b));
  const families = roots.filter((name) => below.has(name)).map((name) => branch(name));
  const loners = roots.filter((name) => !below.has(name)).map((name) => branch(name));
  return h(
    "div",
    { class: "card stack" },
    families.length > 0
      ? [legend(), h("ul", { class: "tree" }, families)]
      : h("p", { class: "quiet" }, "No links are known. Tracing the library compares each reference with the others."),
    families.length > 0 && loners.length > 0 && h("h3", {}, "No known relatives"),
    loners.length > 0 && h("ul", { class: "loners" }, loners),
  );
}

/** @param {Link[]} links */
const isMeasured = (links) => links.some((link) => link.evidence === "measured");

/** @param {Link} link */
function evidence({ evidence, relation, job }) {
  if (evidence === "declared") return h("p", { class: "evidence" }, "Declared by its model card");
  const text = relation ? `Measured: ${words(relation)}` : "Measured";
  return h("p", { class: "evidence" }, job ? h("a", { href: `#/audit/${job}` }, text) : text);
}

const legend = () =>
  h(
    "div",
    { class: "legend" },
    h("p", { class: "measured" }, h("span", {}, h("strong", {}, "Measured"), ": an audit found shared weights.")),
    h("p", { class: "declared" }, h("span", {}, h("strong", {}, "Declared"), ": the model's card names that base.")),
    h(
      "div",
      { class: "quiet" },
      "A match shows no direction: of two models with a measured link, either may have come first.",
    ),
  );
