// node main.js FOLDER node|chromium: races the model in that folder, and prints the result as JSON.

import { readFile } from "node:fs/promises";
import { join } from "node:path";

const [folder, host] = process.argv.slice(2);

async function inNode() {
  const { race } = await import("./race.js");
  return race(await import("onnxruntime-web"), (name) => readFile(join(folder, name)));
}

async function inChromium() {
  const { inPage } = await import("../../js/test/browser.js");
  return inPage({ "/": join(import.meta.dirname, "../.."), "/case/": folder }, (page) =>
    page.evaluate(async () => {
      const ort = await import("/benchmarks/js/node_modules/onnxruntime-web/dist/ort.wasm.min.mjs");
      const { race } = await import("/benchmarks/js/race.js");
      return race(ort, async (name) => (await fetch(`/case/${name}`)).bytes());
    }),
  );
}

console.log(JSON.stringify(await (host === "node" ? inNode() : inChromium())));
