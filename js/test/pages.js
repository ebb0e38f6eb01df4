// The example page, the README's page and a worker, in headless Chromium.

import assert from "node:assert/strict";
import { copyFileSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { inPage } from "./browser.js";
import { FOLDER, ROOT, modelPath, recorded } from "./cases.js";

const { frames, chances } = recorded("detector");
const FAKE_MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"];

function onExample(model, work) {
  return inPage(
    { "/": ROOT },
    async (page, origin) => {
      await page.goto(`${origin}/examples/web/index.html`);
      await page.setInputFiles("#model", model);
      await work(page);
    },
    FAKE_MICROPHONE,
  );
}

test("the example gives the native chances for a sound file", () =>
  onExample(modelPath("detector"), async (page) => {
    await page.evaluate(() => {
      const { set } = Object.getOwnPropertyDescriptor(MessagePort.prototype, "onmessage"),
        seen = (window.seen = []);
      Object.defineProperty(MessagePort.prototype, "onmessage", {
        set(handler) {
          set.call(this, (event) => (seen.push(event.data), handler(event)));
        },
      });
    });
    await page.setInputFiles("#sound", join(FOLDER, "noise.wav"));
    await page.getByText("The sound has ended.").waitFor();
    const [{ ready }, ...seen] = await page.evaluate(() => window.seen);
    assert.match(ready, /^relaxed/);
    assert.ok(seen.length >= frames.length - 2 && seen.every((each) => each.microseconds > 0));
    // Chromium scales positive samples by 32,767.
    seen
      .slice(0, frames.length - 2)
      .forEach((each, at) => assert.ok(Math.abs(each.chance - chances.data[at]) < 0.01, `frame ${at}`));
  }));

test("the example listens to a microphone", () =>
  onExample(modelPath("detector"), async (page) => {
    await page.click("#microphone");
    await page.locator("#chance", { hasText: /^[01]\.\d\d$/ }).waitFor();
    await page.click("#stop");
    await page.getByText("Stopped.").waitFor();
  }));

test("the example says what is wrong with a model or a sound", () =>
  onExample(join(FOLDER, "noise.wav"), async (page) => {
    await page.click("#microphone");
    await page.getByText("not a safetensors file").waitFor();
    await page.setInputFiles("#model", modelPath("amplifier"));
    await page.click("#microphone");
    await page.getByText("the model has no input 'sr'").waitFor();
    await page.setInputFiles("#model", modelPath("detector"));
    await page.setInputFiles("#sound", modelPath("detector"));
    await page.getByText("Unable to decode").waitFor();
  }));

test("the README's page shows a chance, and a worker gets the same", () => {
  const site = join(FOLDER, "site"),
    [, html] = readFileSync(join(ROOT, "README.md"), "utf8").match(/```html\n(.*?)```/s);
  mkdirSync(site, { recursive: true });
  copyFileSync(modelPath("detector"), join(site, "vad.safetensors"));
  writeFileSync(join(site, "index.html"), html);
  writeFileSync(
    join(site, "worker.js"),
    html.replace(/<\/?(script|body).*?>/g, "").replace(/document\.body\.\w+ = (.*);/, "postMessage($1);"),
  );
  return inPage({ "/": site, "/node_modules/leanlstm/": join(ROOT, "js") }, async (page, origin) => {
    await page.goto(`${origin}/index.html`);
    const shown = await page.locator("body", { hasText: /^\s*0\.\d+\s*$/ }).innerText();
    const inWorker = () =>
      new Promise((done) => (new Worker("worker.js", { type: "module" }).onmessage = ({ data }) => done(data)));
    assert.equal(await page.evaluate(inWorker), +shown);
  });
});
