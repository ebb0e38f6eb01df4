// Writes src/wasm.js, which holds the engine and the places of its relaxed instructions.
//
//   node embed.js ENGINE.wasm

import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";

const RELAXED_DOT = Buffer.from([0xfd, 0x93, 0x02]);

const [path] = process.argv.slice(2),
  bytes = readFileSync(path),
  offsets = [];
for (let at = -1; (at = bytes.indexOf(RELAXED_DOT, at + 1)) >= 0;) offsets.push(at);

// Those bytes might also stand in a constant, which must not be changed.
const listing = execFileSync("wasm-dis", ["--all-features", path], { encoding: "latin1", maxBuffer: Infinity });
const count = listing.match(/dot_i8x16_i7x16_add_s/g).length;
if (count !== offsets.length)
  throw new Error(`${path} has ${count} relaxed instructions, and their bytes ${offsets.length} times`);

const source = `export const base64 = "${bytes.toString("base64")}";\nexport const relaxedOffsets = [${offsets}];\n`;
writeFileSync(new URL("src/wasm.js", import.meta.url), source);
