// Opens a page of a server on loopback in headless Chromium, which must be on PATH.

import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { chromium } from "playwright-core";

const TYPES = {
  ".html": "text/html",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".wasm": "application/wasm",
};

/** `folders` has the folder for each start of a path, the longest last. Returns what `work(page, origin)` does. */
export async function inPage(folders, work, flags = []) {
  const server = createServer(async (request, response) => {
    const path = new URL(request.url, "http://localhost").pathname;
    const start = Object.keys(folders).findLast((each) => path.startsWith(each));
    const body =
      path === "/"
        ? "<!doctype html>"
        : await readFile(join(folders[start], path.slice(start.length))).catch(() => null);
    response
      .writeHead(body ? 200 : 404, { "content-type": TYPES[extname(path) || ".html"] ?? "application/octet-stream" })
      .end(body);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const executablePath = execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-quic", ...flags] });
  try {
    const page = await browser.newPage(),
      origin = `http://127.0.0.1:${server.address().port}`;
    await page.goto(origin);
    return await work(page, origin);
  } finally {
    await browser.close();
    server.close();
  }
}
