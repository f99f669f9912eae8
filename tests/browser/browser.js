// Chromium, and the steps that the test and the screenshots share.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

/** @import { Page } from "playwright-core" */

export const WIDTHS = [1280, 360];

export const PAGES = [
  "audit",
  "new/model",
  "new/discovery",
  "new/sweep",
  "new/projection",
  "new/spectral",
  "new/comparison",
  "jobs",
  "library",
  "system",
];

export function launch() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const names = ["chromium", "chromium-browser", "google-chrome"];
  const executablePath =
    process.env.CHROMIUM ?? names.flatMap((name) => folders.map((folder) => join(folder, name))).find(existsSync);
  if (!executablePath) throw new Error("Chromium is not on PATH. Install it, or set CHROMIUM to its path.");
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

/**
 * @param {Page} page
 * @param {string} key
 */
export async function signIn(page, key) {
  await page.getByLabel("API key").fill(key);
  await page.keyboard.press("Enter");
  await page.getByRole("button", { name: "Sign out" }).waitFor();
}

/**
 * Opens a page afresh, and waits until all of it has loaded.
 * @param {Page} page
 * @param {string} route
 */
export async function visit(page, route) {
  await page.evaluate((hash) => {
    document.querySelector("main")?.setAttribute("aria-busy", "true");
    if (location.hash === hash) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = hash;
  }, `#/${route}`);
  await page.locator("[aria-busy]").first().waitFor({ state: "detached" });
}

/** @param {Page} page */
export const scrollsSideways = (page) =>
  page.evaluate(() => document.documentElement.scrollWidth > document.documentElement.clientWidth);
