// Building and refreshing elements. A string only ever becomes a text node, so users' text stays text.

/**
 * @typedef {Node | string | false | null | undefined} Child
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} Attributes
 */

/** @param {(Child | Child[])[]} children */
const present = (children) => children.flat().filter((child) => typeof child === "string" || child instanceof Node);

/**
 * An element. A function under `onNAME` listens for that event.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (typeof value === "string" || typeof value === "number") element.setAttribute(name, String(value));
  }
  element.append(...present(children));
  return element;
}

/** @param {string} id An element of index.html. */
export const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

let ids = 0;
export const newId = () => `id-${++ids}`;

/**
 * Gives `region` new content and touches only what differs, so that focus, selection and scrolling survive.
 * A control that must be replaced hands its focus to the one with the same `data-key`.
 * @param {HTMLElement} region
 * @param {(Child | Child[])[]} children
 */
export function refresh(region, ...children) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const key = focused?.getAttribute("data-key");
  mergeChildren(region, h("div", {}, ...children));
  if (!focused || (focused.isConnected && focused.getAttribute("data-key") === key)) return;
  const successor = key ? region.querySelector(`[data-key="${CSS.escape(key)}"]:not(:disabled)`) : null;
  if (!(successor instanceof HTMLElement)) region.tabIndex = -1;
  (successor instanceof HTMLElement ? successor : region).focus({ preventScroll: true });
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function mergeChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  for (const extra of [...old.childNodes].slice(wanted.length)) extra.remove();
  for (const [index, node] of wanted.entries()) {
    const current = old.childNodes[index];
    if (current) merge(current, node);
    else old.append(node);
  }
}

/**
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function merge(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  // A button's listener cannot be copied, so the button goes as a whole.
  if (old instanceof Element && fresh instanceof Element && old.tagName === fresh.tagName && !old.matches("button")) {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
    mergeChildren(old, fresh);
  } else {
    old.replaceWith(fresh);
  }
}

/** @param {string} message Spoken by screen readers, and not shown. */
export function announce(message) {
  if (part("announcer").textContent !== message) part("announcer").textContent = message;
}
