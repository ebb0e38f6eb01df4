// The tarball, as a user installs it into an empty project.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { build } from "vite";
import { ROOT, modelPath, recorded } from "./cases.js";

const project = mkdtempSync(join(tmpdir(), "leanlstm-"));
const run = (program, ...words) => execFileSync(program, words, { cwd: project, encoding: "utf8" });
after(() => rmSync(project, { recursive: true }));

const [packed] = Object.values(JSON.parse(run("npm", "pack", "--json", join(ROOT, "js"))));
writeFileSync(join(project, "package.json"), '{ "type": "module" }');
run("npm", "install", "--offline", "--no-audit", "--no-fund", `./${packed.filename}`);
const { frames, chances } = recorded("detector");
const program = `import { load } from "leanlstm";
  const model = await load(${JSON.stringify(modelPath("detector"))});
  const input = { data: Float32Array.of(${frames[0].data}), dims: [1, 576] };
  const { output } = model.stream().run({ input, sr: { data: BigInt64Array.of(16000n), dims: [] } });
  console.log(output.data[0]);`;
writeFileSync(join(project, "main.js"), program);

test("it is under 1.5 MB, with its licence, no dependencies and the version of the library", () => {
  assert.ok(packed.unpackedSize < 1_500_000, `${packed.unpackedSize} bytes`);
  assert.ok(packed.files.some((file) => file.path === "LICENSE"));
  assert.equal(run("npm", "ls", "--all", "--parseable").trim().split("\n").length, 2);
  assert.ok(readFileSync(join(ROOT, "pyproject.toml"), "utf8").includes(`\nversion = "${packed.version}"`));
});

test("it runs as installed", () => assert.equal(+run(process.execPath, "main.js"), chances.data[0]));

for (const [target, options] of Object.entries({
  browser: { rolldownOptions: { input: "main.js" } },
  server: { ssr: "main.js" },
})) {
  test(`it runs from a bundle for a ${target}`, async () => {
    const { output } = await build({
      root: project,
      logLevel: "error",
      ssr: { noExternal: true },
      build: { ...options, write: false },
    });
    assert.equal(output.length, 1);
    writeFileSync(join(project, "bundle.js"), output[0].code);
    assert.equal(+run(process.execPath, "bundle.js"), chances.data[0]);
  });
}

test("its types take a right program, and refuse a wrong one", () => {
  writeFileSync(join(project, "typed.ts"), `${program}\n// @ts-expect-error\nmodel.run({ input: input.data });`);
  const options = ["--strict", "--noEmit", "--target", "es2022", "--module", "nodenext"];
  assert.equal(run(join(ROOT, "js/node_modules/.bin/tsc"), ...options, "typed.ts"), "");
});
