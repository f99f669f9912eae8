// A real server on a free loopback port, with a data folder of its own.

import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { chmod, mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

/** @param {string} path From the repository's root. */
export const inRepository = (path) => fileURLToPath(new URL(`../../${path}`, import.meta.url));

export async function startServer() {
  const binary = process.env.FOREBEAR_BIN ?? inRepository("target/release/forebear");
  const key = randomUUID();
  const folder = await mkdtemp(join(tmpdir(), "forebear-browser-"));
  // Under root, Postgres runs as another user.
  await chmod(folder, 0o755);
  const options = ["--listen", "127.0.0.1:0", "--data-dir", join(folder, "data"), "--offline"];
  const server = spawn(binary, ["serve", ...options, "--model-root", inRepository("tests/fixtures")], {
    env: { ...process.env, FOREBEAR_API_KEY: key },
    stdio: ["ignore", "ignore", "pipe"],
  });
  const ended = once(server, "close").catch(String);
  const removeFolder = () => rm(folder, { recursive: true, force: true });

  /** @type {string} */
  const url = await new Promise((resolve, reject) => {
    let log = "";
    createInterface(server.stderr).on("line", (line) => {
      log += `\n${line}`;
      const address = line.match(/listening.*?(http:\/\/127\.0\.0\.1:\d+)/)?.[1];
      if (address) resolve(address);
    });
    ended.then((how) => reject(new Error(`${binary} did not start (${how}). Build it, or set FOREBEAR_BIN.${log}`)));
  }).catch(async (error) => {
    await removeFolder();
    throw error;
  });

  async function stop() {
    server.kill("SIGTERM");
    await ended;
    await removeFolder();
  }
  return { url, key, folder, stop };
}
