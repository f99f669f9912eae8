// The parts of the API's answers that the dashboard reads. Only the type checker loads this file.

/**
 * @typedef {"read" | "write" | "admin" | "operator"} Scope
 * @typedef {{id: string, name: string, project: string, scopes: Scope[], expires_at: string | null}} Key
 * @typedef {{code: string, title: string, detail: string}} Problem
 * @typedef {{license: string | null}} Card
 * @typedef {{id: string, name: string | null}} StoredSet
 * @typedef {{id: string, model: string, created_at: string, files: {name: string, size: number}[]}} Upload
 */

/**
 * @template T
 * @typedef {{items: T[], next_cursor: string | null}} List
 */

/**
 * @typedef {object} Job
 * @property {string} id
 * @property {string} kind
 * @property {string | null} label
 * @property {string} status
 * @property {boolean} done
 * @property {{phase: string, fraction: number}} progress
 * @property {string} created_at
 * @property {string | null} started_at
 * @property {string | null} finished_at
 * @property {number} attempts
 * @property {Record<string, unknown>} request
 * @property {unknown} result
 * @property {string[]} artifacts
 * @property {Problem | null} error
 * @property {string | null} repeats
 */

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {string} name
 * @property {string} source
 * @property {boolean} reference
 * @property {string} family
 * @property {number} parameters
 * @property {string} precision
 * @property {Card} card
 */

/**
 * @typedef {"derived" | "no_match" | "inconclusive"} Verdict
 *
 * @typedef {object} Candidate
 * @property {string} model
 * @property {Verdict} verdict
 * @property {string | null} reason
 * @property {Problem | null} error
 * @property {number | null} false_match_rate
 * @property {{best_pair: number, layer_map: (number | null)[]} | null} neuron_match
 */

/**
 * @typedef {object} Attribution
 * @property {Verdict} verdict
 * @property {string | null} parent
 * @property {string | null} relation
 * @property {number | null} false_match_rate
 * @property {{model: string, share: number, license: string | null}[]} parents
 * @property {{base: string, claimed_by: string, status: string, reason: string}[]} claims
 * @property {Candidate[]} candidates
 * @property {string[]} limits
 */

/**
 * @typedef {{name: string, family: string, parameters: number, license: string | null}} Relative
 * @typedef {"measured" | "declared"} Evidence
 * @typedef {{child: string, parent: string, evidence: Evidence, relation: string | null, job: string | null}} Link
 * @typedef {{models: Relative[], links: Link[]}} FamilyTree
 */

/**
 * @typedef {object} Memory
 * @property {number | null} process_bytes
 * @property {number} resident_bytes
 * @property {number} budget_bytes
 * @property {number | null} device_free_bytes
 * @property {number | null} device_total_bytes
 */

/**
 * @typedef {object} Worker
 * @property {string} id
 * @property {string} host
 * @property {string} device
 * @property {string} precision
 * @property {string} started_at
 * @property {string} seen_at
 * @property {string[]} jobs
 * @property {Memory} memory
 * @property {{model: string, digest: string, bytes: number, pinned: boolean}[]} resident
 */

/**
 * @typedef {{lane: string, queued: number, running: number}} Lane
 * @typedef {{version: string, queue: Lane[], workers: Worker[], pinned: string[]}} System
 */

/**
 * What a page is given. The signal fires when the reader leaves it.
 * @typedef {{signal: AbortSignal, id: string, query: URLSearchParams}} Visit
 */

export {};
