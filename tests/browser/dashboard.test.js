// One reader's way through the dashboard, in a real browser against a real server. Each step builds on the last.

import assert from "node:assert/strict";
import { cp, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { after, afterEach, before, describe, it } from "node:test";
import { launch, PAGES, scrollsSideways, signIn, visit, WIDTHS } from "./browser.js";
import { inRepository, startServer } from "./server.js";

/** @import { Browser, Page } from "playwright-core" */

const MARKUP = `<img src=x onerror="console.error('ran')">`;

describe("the dashboard", () => {
  /** @type {Awaited<ReturnType<typeof startServer>>} */
  let server;
  /** @type {Browser} */
  let browser;
  /** @type {Page} */
  let page;
  /** @type {string[]} Console errors, which include CSP violations, and requests to other origins. */
  const faults = [];
  let auditId = "";

  /** @param {string} name */
  const press = (name) => page.getByRole("button", { name, exact: true }).click();
  /** @param {string | RegExp} text */
  const see = (text) => page.locator("main").getByText(text).first().waitFor();
  // Read from outside: Playwright adds listeners to a frame that it enters, and the sandbox reports them as scripts.
  const report = () =>
    page.locator("iframe").evaluateHandle((/** @type {HTMLIFrameElement} */ frame) => {
      return /** @type {Document} */ (frame.contentDocument).documentElement;
    });
  const verdict = () => page.getByRole("region", { name: "Verdict" }).innerText();

  /** @param {() => Promise<unknown>} start */
  async function downloaded(start) {
    const [download] = await Promise.all([page.waitForEvent("download"), start()]);
    return readFile(await download.path(), "utf8");
  }

  /** @param {number} status The browser logs every refusal as an error, so one that was provoked is taken out. */
  function expectRefusal(status) {
    const index = faults.findIndex((fault) => fault.includes(`status of ${status}`));
    assert.notEqual(index, -1);
    faults.splice(index, 1);
  }

  before(async () => {
    server = await startServer();
    browser = await launch();
    page = await browser.newPage();
    page.setDefaultTimeout(60_000);
    page.on("pageerror", (error) => faults.push(String(error)));
    page.on("console", (message) => {
      if (message.type() === "error" || /Content.Security.Policy/i.test(message.text())) faults.push(message.text());
    });
    page.context().on("request", (request) => {
      const url = new URL(request.url());
      if (url.protocol !== "data:" && url.origin !== server.url) faults.push(`a request to ${url}`);
    });
  });

  afterEach(() => assert.deepEqual(faults.splice(0), []));

  after(async () => {
    await browser?.close();
    await server?.stop();
  });

  it("comes with a content security policy", async () => {
    const policy = (await page.goto(server.url))?.headers()["content-security-policy"] ?? "";
    assert.match(policy, /default-src 'none'/);
    assert.match(policy, /script-src 'self'(;|$)/);
  });

  it("refuses a wrong key, and keeps a right one across a reload", async () => {
    await page.getByLabel("API key").fill("not-the-key");
    await press("Sign in");
    await see("does not accept this key");
    expectRefusal(401);
    await signIn(page, server.key);
    await page.reload();
    await see("Audit a model");
  });

  it("leads from an empty library to adding a reference", async () => {
    await see("The library is empty");
    await page.getByRole("link", { name: "Add a reference" }).click();
    await see("New model");
    for (const name of ["llama", "gpt2"]) {
      await visit(page, "new/model");
      await page.getByLabel("Or type a Hub id").fill(`file:${name}`);
      await page.getByLabel(/^Name/).fill(`base-${name}`);
      await page.getByLabel("Quick").check();
      await press("Register the model");
      await see("Succeeded");
    }
  });

  it("uploads only a folder's model files, and names the parent", async () => {
    const suspect = join(server.folder, "suspect");
    await cp(inRepository("tests/fixtures/llama"), suspect, { recursive: true });
    await writeFile(join(suspect, "optimizer.pt"), "left by a trainer");
    await visit(page, "audit");
    const [chooser] = await Promise.all([page.waitForEvent("filechooser"), press("Choose a folder")]);
    await chooser.setFiles(suspect);
    await see(/4 files.*2 other files will not be sent/);
    await page.getByLabel("Quick").check();
    await page.getByLabel("Label").fill(MARKUP);
    await press("Start the audit");
    assert.match(await verdict(), /Derived\s+This model shares weights with base-llama\..*Identical/s);
    assert.match(await page.getByRole("row", { name: "base-gpt2" }).innerText(), /No match/);
    auditId = page.url().split("/").at(-1) ?? "";
  });

  it("finds no match among references that are unrelated", async () => {
    await visit(page, "audit");
    await page.getByLabel("Or type a Hub id").fill("file:llama");
    await page.getByLabel("Quick").check();
    await page.getByLabel("Models that I choose").check();
    await page.getByRole("checkbox", { name: "base-gpt2" }).check();
    await press("Start the audit");
    assert.match(await verdict(), /No match\s+This model does not match base-gpt2\./);
  });

  it("shows markup in a label as text", async () => {
    for (const route of ["audit", `audit/${auditId}`, "jobs", `jobs/${auditId}`]) {
      await visit(page, route);
      await see(MARKUP);
      assert.equal(await page.locator("main img").count(), 0);
    }
    assert.equal(await (await report()).evaluate((root) => root.querySelectorAll("[onerror]").length), 0);
  });

  it("shows a report whole, with no scripts, and saves the files", async () => {
    await visit(page, `jobs/${auditId}`);
    assert.equal(await page.locator("iframe").getAttribute("sandbox"), "allow-same-origin allow-downloads");
    const root = await report();
    assert.match(await root.evaluate((root) => root.textContent), /base-llama/);
    assert.ok(
      await root.evaluate((root) => root.scrollHeight <= root.clientHeight + 1),
      "the frame cuts the report off",
    );
    const savePlot = () =>
      root.evaluate((root) => /** @type {HTMLElement} */ (root.querySelector("a[download]")).click());
    assert.ok(await downloaded(savePlot));
    assert.equal(JSON.parse(await downloaded(() => press("Result (JSON)"))).parent, "base-llama");
    assert.ok(JSON.parse(await downloaded(() => press("Signed attestation"))).signatures);
  });

  it("shows why a request is refused", async () => {
    await visit(page, "new/discovery");
    await page.getByLabel("Model", { exact: true }).fill("base-llama");
    await page.getByText("Advanced").click();
    await page.getByLabel("Further fields").fill('{"no_such_field": 1}');
    await press("Start the discovery");
    await page.getByRole("alert").getByText("no_such_field").waitFor();
    expectRefusal(400);
  });

  it("runs a discovery on an uploaded probe set, and a projection on that", async () => {
    await page.getByLabel("Further fields").fill('{"zone_size": 2}');
    const [chooser] = await Promise.all([page.waitForEvent("filechooser"), press("Upload: Probe set")]);
    await chooser.setFiles(inRepository("assets/probes.json"));
    await page.locator("option:checked", { hasText: "probes" }).waitFor({ state: "attached" });
    await page.getByLabel("Groups").fill("cats");
    await press("Start the discovery");
    await see("Succeeded");
    await visit(page, "new/projection");
    await page.getByLabel("Texts").fill("How do kittens hunt?");
    await press("Start the projection");
    await see("Succeeded");
  });

  it("filters the jobs, and saves them as CSV", async () => {
    await visit(page, "jobs");
    await page.getByLabel("Kind").selectOption("model");
    await page.getByRole("link", { name: MARKUP }).waitFor({ state: "detached" });
    assert.equal(await page.locator("tbody tr").count(), 2);
    assert.equal((await downloaded(() => press("Download CSV"))).trim().split("\n").length, 3);
  });

  it("waits for as long as a busy server asks", async () => {
    const busy = { status: 429, headers: { "Retry-After": "1" }, json: { detail: "too many requests" } };
    await page.route("**/v1/system", (route) => route.fulfill(busy), { times: 1 });
    const started = performance.now();
    await visit(page, "system");
    assert.ok(performance.now() - started >= 1000);
    await see("Workers");
    expectRefusal(429);
  });

  it("pins a model by keyboard, and keeps the focus while it refreshes", async () => {
    await page.getByRole("button", { name: /^Pin / }).first().press("Enter");
    await page
      .getByRole("button", { name: /^Unpin / })
      .first()
      .waitFor();
    await page.waitForResponse("**/v1/system");
    assert.equal(await page.locator(":focus").innerText(), "Unpin");
  });

  it("traces the library", async () => {
    await visit(page, "library");
    await press("Trace the library");
    await see("Traced 2 references.");
  });

  it("fits every page on a wide and a narrow screen, with the focus on its title", async () => {
    for (const width of WIDTHS) {
      await page.setViewportSize({ width, height: 800 });
      for (const route of [...PAGES, `audit/${auditId}`, `jobs/${auditId}`]) {
        await visit(page, route);
        assert.deepEqual(await page.locator(".error:not(:empty)").allInnerTexts(), [], route);
        assert.equal(await page.locator("h1:focus").count(), 1, route);
        assert.equal(await scrollsSideways(page), false, `${route} at ${width} px`);
      }
    }
  });

  it("deletes a job and a reference after asking", async () => {
    const confirm = () => page.getByRole("dialog").getByRole("button", { name: "Delete" }).click();
    await visit(page, `jobs/${auditId}`);
    await press("Delete");
    await confirm();
    await page.getByRole("heading", { name: "Jobs", exact: true }).waitFor();
    assert.equal(await page.getByRole("link", { name: MARKUP }).count(), 0);
    await visit(page, "library");
    await press("Delete base-gpt2");
    await confirm();
    await page.getByRole("row", { name: "base-gpt2" }).waitFor({ state: "detached" });
  });

  it("offers a key that can only read nothing that writes", async () => {
    await page.route("**/v1/key", async (route) => {
      const key = await (await route.fetch()).json();
      await route.fulfill({ json: { ...key, scopes: ["read"] } });
    });
    await page.reload();
    await see("Registered models");
    for (const route of ["audit", "new/sweep", "library", "system"]) {
      await visit(page, route);
      assert.deepEqual(await page.locator("main").getByRole("button").allInnerTexts(), [], route);
    }
  });

  it("forgets the key on signing out", async () => {
    await press("Sign out");
    await page.getByLabel("API key").waitFor();
    assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length), 0);
  });
});
