// Saves every page of a running dashboard, and each job's page, at a wide and a narrow size.

import { join } from "node:path";
import { parseArgs } from "node:util";
import { launch, PAGES, scrollsSideways, signIn, visit, WIDTHS } from "./browser.js";

/** @import { Job } from "../../assets/dashboard/types.js" */

const { positionals, values } = parseArgs({
  allowPositionals: true,
  options: { dark: { type: "boolean" }, jobs: { type: "string", default: "50" } },
});
const [url, key, folder] = positionals;
if (!url || !key || !folder) {
  console.error("usage: node screenshots.js URL KEY FOLDER [--dark] [--jobs NEWEST]");
  process.exit(2);
}

const listed = await fetch(new URL(`/v1/jobs?limit=${values.jobs}`, url), {
  headers: { Authorization: `Bearer ${key}` },
});
if (!listed.ok) throw new Error(`The jobs cannot be listed: ${await listed.text()}`);
/** @type {Job[]} */
const jobs = (await listed.json()).items;
const shots = [
  ...PAGES.map((route) => ({ route, name: route.replace("/", "-") })),
  ...jobs.flatMap(({ id, kind }) => [
    { route: `jobs/${id}`, name: `job-${kind}-${id.slice(-8)}` },
    ...(kind === "attribution" ? [{ route: `audit/${id}`, name: `verdict-${id.slice(-8)}` }] : []),
  ]),
];

const browser = await launch();
try {
  for (const width of WIDTHS) {
    const page = await browser.newPage({
      viewport: { width, height: 800 },
      colorScheme: values.dark ? "dark" : "light",
    });
    /** @param {string} name */
    const save = async (name) => {
      const path = join(folder, `${name}-${width}.png`);
      // A frame that lies outside the window may be left unpainted.
      const height = await page.evaluate(() => document.documentElement.scrollHeight);
      await page.setViewportSize({ width, height });
      await page.screenshot({ path });
      await page.setViewportSize({ width, height: 800 });
      console.log((await scrollsSideways(page)) ? `${path} scrolls sideways` : path);
    };
    await page.goto(url);
    await page.getByLabel("API key").waitFor();
    await save("sign-in");
    await signIn(page, key);
    for (const { route, name } of shots) {
      await visit(page, route);
      await save(name);
    }
    await page.close();
  }
} finally {
  await browser.close();
}
