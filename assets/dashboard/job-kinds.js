// Every kind of job and the main fields of its request. The forms are drawn from this table.

/**
 * @typedef {object} Field
 * @property {string} name In the request.
 * @property {string} label
 * @property {"checkpoint" | "choice" | "choices" | "count" | "discovery" | "flag" | "lines" | "model" | "models"
 *   | "numbers" | "references" | "set" | "text" | "words"} type
 * @property {string} [hint]
 * @property {string} [placeholder] For an optional field, what the server takes if it is left empty.
 * @property {boolean} [required]
 * @property {Record<string, string>} [options] Each value, and what it is called.
 * @property {string[] | boolean} [initial]
 * @property {string} [route] Where a set of this kind is stored.
 */

/**
 * @typedef {object} Kind
 * @property {string} title
 * @property {string} purpose
 * @property {string} route
 * @property {string} verb On the button.
 * @property {Field[]} fields
 * @property {object} [example] Of further fields. Without it, the form has no box for them.
 */

const MODEL_NAMES = "A registered name, a Hub id such as HuggingFaceTB/SmolLM2-135M, or file:PATH.";
const BUILT_IN = "The built-in set";

/** @satisfies {Record<string, Field>} */
const SHARED = {
  model: { name: "model", label: "Model", type: "model", required: true, hint: MODEL_NAMES },
  probes: { name: "probe_set", label: "Probe set", type: "set", route: "/probe-sets", placeholder: BUILT_IN },
  concepts: { name: "concept_set", label: "Concept set", type: "set", route: "/concept-sets", placeholder: BUILT_IN },
  treebank: { name: "treebank", label: "Treebank", type: "set", route: "/treebanks", hint: "For parts of speech." },
  paired: { name: "paired_contexts", label: "Paired contexts", type: "set", route: "/corpora", hint: "For transport." },
  groups: { name: "groups", label: "Groups", type: "words", placeholder: "All", hint: "Separated by commas." },
  k: { name: "k", label: "Subspace dimension", type: "count", placeholder: "32" },
  label: { name: "label", label: "Label", type: "text", hint: "To find the job again." },
};

/** @type {Record<string, Kind>} */
export const KINDS = {
  attribution: {
    title: "Audit",
    purpose: "Find out whether a model's weights came from one in the library.",
    route: "/attributions",
    verb: "Start the audit",
    fields: [
      { name: "suspect", label: "Model to audit", type: "checkpoint", required: true },
      {
        name: "depth",
        label: "Depth",
        type: "choice",
        options: { full: "Full: also runs the model, and sees through more disguises", quick: "Quick: weights alone" },
      },
      { name: "against", label: "Compare with", type: "references" },
      { name: "claimed_base", label: "Claimed base", type: "model", hint: "What the model is said to come from." },
      SHARED.label,
    ],
  },
  model: {
    title: "Model",
    purpose: "Register a model under a name. As a reference, it joins the library that audits compare with.",
    route: "/models",
    verb: "Register the model",
    fields: [
      { name: "source", label: "Model to register", type: "checkpoint", required: true },
      { name: "name", label: "Name", type: "text", hint: "With no colon. By default, that of its source." },
      SHARED.label,
      { name: "reference", label: "Use it as a reference in audits", type: "flag", initial: true },
      {
        name: "depth",
        label: "Depth",
        type: "choice",
        options: { full: "Full: prepares it for full audits now", quick: "Quick: leaves that to the first full audit" },
      },
    ],
  },
  discovery: {
    title: "Discovery",
    purpose: "Find the layers and directions in which a model follows meaning and ignores wording.",
    route: "/discoveries",
    verb: "Start the discovery",
    fields: [SHARED.model, SHARED.probes, SHARED.groups, SHARED.k, SHARED.label],
    example: { zone_rule: "selectivity", zone_size: 4, ridge: 0.0001 },
  },
  sweep: {
    title: "Sweep",
    purpose: "Patch the discovered directions layer by layer, to test whether they cause the output.",
    route: "/sweeps",
    verb: "Start the sweep",
    fields: [
      SHARED.model,
      SHARED.probes,
      SHARED.groups,
      { name: "layers", label: "Layers", type: "numbers", placeholder: "All", hint: "From 0, separated by commas." },
      { name: "alphas", label: "Strengths (alpha)", type: "numbers", placeholder: "1", hint: "Separated by commas." },
      SHARED.label,
      { name: "controls", label: "Repeat with PCA and random subspaces, as controls", type: "flag" },
    ],
    example: { ks: [4, 8], donors: ["between"], components: ["invariant"] },
  },
  projection: {
    title: "Projection",
    purpose: "Place new texts in the subspaces that a discovery found.",
    route: "/projections",
    verb: "Start the projection",
    fields: [
      { name: "discovery", label: "Discovery", type: "discovery", required: true },
      { name: "texts", label: "Texts", type: "lines", required: true, hint: "One a line." },
      SHARED.groups,
      SHARED.label,
    ],
    example: { layers: [2, 3] },
  },
  spectral: {
    title: "Spectral report",
    purpose: "See where concept directions lie in the spectrum of a model's unembedding.",
    route: "/spectral-reports",
    verb: "Start the report",
    fields: [
      SHARED.model,
      {
        name: "analyses",
        label: "Analyses",
        type: "choices",
        hint: "With none ticked: the first five, and any whose input is given.",
        options: {
          spectrum: "Spectrum",
          random_directions: "Random directions",
          difference_of_means: "Difference of means",
          probes: "Probes",
          unembedding: "Unembedding",
          sae: "Autoencoder features",
          split_injection: "Injection by band",
          pos_probing: "Parts of speech",
          transport: "Transport",
          by_layer: "By layer",
        },
      },
      SHARED.concepts,
      { name: "corpus", label: "Corpus", type: "set", route: "/corpora", placeholder: "None: all tokens" },
      SHARED.treebank,
      SHARED.paired,
      { name: "sae", label: "Sparse autoencoder", type: "set", route: "/saes" },
      SHARED.label,
    ],
    example: { centre: true, context: "bare", seed: 1 },
  },
  comparison: {
    title: "Comparison",
    purpose: "Set several models side by side.",
    route: "/comparisons",
    verb: "Start the comparison",
    fields: [
      {
        name: "models",
        label: "Models",
        type: "models",
        required: true,
        hint: `Two or more, one a line. ${MODEL_NAMES}`,
      },
      {
        name: "analyses",
        label: "Analyses",
        type: "choices",
        initial: ["geometry"],
        options: { geometry: "Geometry", spectral: "Spectral", pos_probing: "Parts of speech", transport: "Transport" },
      },
      SHARED.probes,
      SHARED.concepts,
      SHARED.treebank,
      SHARED.paired,
      { name: "group", label: "Group", type: "text", placeholder: "The probe set's first" },
      SHARED.label,
    ],
    example: { layer: 2, k: 8, perplexity: 10 },
  },
};

/** @param {string} kind */
export const kindTitle = (kind) => KINDS[kind]?.title ?? kind;
