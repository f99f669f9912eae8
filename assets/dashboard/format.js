// Numbers, times and the API's names, as people read them.

/** @param {string} name Such as `no_match`. */
export const words = (name) => name.replace("fine_tuned", "fine-tuned").replaceAll("_", " ");

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {string} text The API's details and reasons start in lower case and have no full stop. */
export const sentence = (text) => text.replace(/^[a-z]+ /, capital).replace(/[^.?!]$/, "$&.");

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} fraction */
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;

/** @param {number} count */
export const compact = (count) => count.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} size */
export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  const scaled = size / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 10 ? 1 : 0)} ${units[power]}`;
}

/** @param {number | null} rate A bound, so it is rounded up; the digits of a tiny one are extrapolated and left out. */
export function odds(rate) {
  if (rate === null) return "Not known";
  if (rate < 1e-9) return "Under 1 in a billion";
  if (rate > 0.5) return "As good as chance";
  return `1 in ${Math.floor(1 / rate).toLocaleString("en", { maximumSignificantDigits: 2, roundingMode: "floor" })}`;
}

/** @param {string} time */
export function when(time) {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString(undefined, { year, month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
}

/**
 * @param {string} start
 * @param {string | null} end Null for now.
 */
export function elapsed(start, end) {
  const seconds = Math.max(0.1, ((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000);
  if (seconds < 60) return `${seconds.toFixed(end && seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

/** @param {string} digest */
export const shortDigest = (digest) => digest.replace("sha256:", "").slice(0, 12);

/** @param {string} id Its end, since ids start with the time and so look alike. */
export const shortId = (id) => id.slice(-8);
