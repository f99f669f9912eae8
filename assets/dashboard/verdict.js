// An attribution's result in plain words.

import { h } from "./dom.js";
import { capital, counted, odds, percent, sentence, words } from "./format.js";
import { badge, facts, section, table } from "./widgets.js";

/** @import { Attribution, Candidate } from "./types.js" */

const SAMPLED_NEURONS = 64;
/** A library may hold thousands. The nearest come first. */
const CANDIDATES_SHOWN = 10;

/** @type {Record<string, string>} */
const RELATIONS = {
  identical: "It has the same files as the parent.",
  repackaged: "It has the parent's weights in other files, or cast to another float type.",
  quantized: "It has the parent's weights, rounded.",
  fine_tuned: "It has the parent's shape, with the weights changed in place.",
  restructured: "Layers or neurons were dropped, added, moved or zeroed, or the residual stream was rotated.",
  merged: "It is a weighted sum of several references, or has layers from several.",
  shared_embeddings: "It has a reference's word embedding, but no reference's blocks.",
  unrelated: "Nothing of any reference was found in it. It may still come from a model that was not compared.",
};

/** @param {Attribution} result */
export function finding({ verdict, parent, parents, candidates }) {
  if (verdict === "inconclusive") return "The evidence does not settle where this model came from.";
  if (verdict === "no_match") {
    return candidates.length === 1
      ? `This model does not match ${candidates[0]?.model}.`
      : `This model matches none of the ${counted(candidates.length, "reference")}.`;
  }
  const names = parents.length > 1 ? parents.map(({ model }) => model) : [parent ?? "a reference"];
  return `This model shares weights with ${new Intl.ListFormat("en-GB").format(names)}.`;
}

/** @param {Attribution} result */
export function verdict(result) {
  const limits = result.limits.map((limit) => h("li", {}, limit));
  return h(
    "div",
    {},
    summary(result),
    result.claims.length > 0 && section("Claimed bases", claims(result)),
    section("References compared", candidates(result.candidates)),
    limits.length > 0 && section("What this does not show", h("ul", { class: "prose" }, limits)),
  );
}

/** @param {Attribution} result */
function summary(result) {
  const { verdict, relation, parents, candidates } = result;
  const open = candidates.find((candidate) => candidate.verdict === "inconclusive");
  const meaning = relation ? RELATIONS[relation] : open && `${open.model}: ${doubt(open)}`;
  const rate = [
    odds(result.false_match_rate),
    h("p", { class: "hint" }, "How often an unrelated model would match this well."),
  ];
  const sources = parents.map(({ model, share, license }) =>
    h(
      "div",
      {},
      parents.length > 1 ? `${model} (${percent(share)})` : model,
      h("p", { class: "hint" }, license ? `Declares the licence ${license}.` : "Declares no licence."),
    ),
  );
  return h(
    "section",
    { class: "card verdict", "data-state": verdict, "aria-label": "Verdict" },
    badge(verdict),
    h("h2", {}, finding(result)),
    meaning && h("p", {}, meaning),
    verdict === "derived" &&
      facts({
        [parents.length > 1 ? "Parents" : "Nearest parent"]: sources.length > 0 ? sources : result.parent,
        Relation: relation && capital(words(relation)),
        "False-match rate": rate,
      }),
  );
}

/** @param {Candidate} candidate */
const doubt = ({ reason, error }) => sentence(reason ?? error?.detail ?? "");

/** @param {Attribution} result */
const claims = (result) =>
  table(result.claims, [
    { title: "Base", cell: (claim) => claim.base },
    { title: "Claimed by", cell: (claim) => (claim.claimed_by === "request" ? "The request" : "Its model card") },
    { title: "Status", cell: (claim) => badge(claim.status) },
    { title: "Why", cell: (claim) => sentence(claim.reason), class: "flowing" },
  ]);

/** @param {Candidate[]} all */
function candidates(all) {
  const rest = all.slice(CANDIDATES_SHOWN);
  const key = `${SAMPLED_NEURONS} neurons are drawn from each layer of a reference, and the best layer counts.`;
  return [
    h("p", { class: "quiet" }, `${key} A match needs 24 or more.`),
    candidateTable(all.slice(0, CANDIDATES_SHOWN)),
    rest.length > 0 && h("details", {}, h("summary", {}, counted(rest.length, "more reference")), candidateTable(rest)),
  ];
}

/** @param {Candidate[]} rows */
const candidateTable = (rows) =>
  table(rows, [
    { title: "Reference", cell: (row) => [row.model, h("p", { class: "hint" }, doubt(row))] },
    { title: "Verdict", cell: (row) => badge(row.verdict) },
    { title: "Neurons found", cell: neuronsFound },
    { title: "Layers traced", cell: layersTraced },
    { title: "False-match rate", cell: (row) => odds(row.false_match_rate) },
  ]);

/** @param {Candidate} candidate */
function neuronsFound({ neuron_match: match, verdict }) {
  if (!match) return "Not compared";
  const bar = h("meter", {
    max: SAMPLED_NEURONS,
    value: match.best_pair,
    "data-state": verdict,
    "aria-hidden": "true",
  });
  return h("span", { class: "gauge" }, bar, `${match.best_pair} of ${SAMPLED_NEURONS}`);
}

/** @param {Candidate} candidate */
const layersTraced = ({ neuron_match: match }) =>
  match ? `${match.layer_map.filter((layer) => layer !== null).length} of ${match.layer_map.length}` : "Not compared";
