// A bundle's towers and its search, in onnxruntime-web: docs/bundle.md.

import { InferenceSession, Tensor } from "./node_modules/onnxruntime-web/dist/ort.wasm.bundle.min.mjs";
import { encoder } from "./codebook.js";
import { speller } from "./spelling.js";
import { CLIP_TEXT, tokenizer } from "./tokens.js";

const BATCH = 16384; // Codes a run of lookup.onnx, which takes 20 times their size in memory.

/** A tower's output as a vector of length 1. */
export function unitVector(embedding, tower) {
  const steps = Float32Array.from(embedding, (value) => value - tower.output.zero_point);
  const length = Math.hypot(...steps) || 1;
  return steps.map((step) => step / length);
}

export async function openBundle(folder) {
  async function read(name) {
    // A cached file of another bundle would give wrong results.
    const response = await fetch(`${folder}/${name}`, { cache: "no-cache" });
    if (!response.ok) throw new Error(`${folder}/${name} is missing. Copy a bundle with ONNX files to ${folder}/.`);
    return response;
  }
  const bytes = async (name) => (await read(name)).arrayBuffer();
  const session = async (name) => InferenceSession.create(await bytes(name));

  const manifest = await (await read("manifest.json")).json();
  if (![2, 3].includes(manifest.format_version))
    throw new Error(`The bundle has version ${manifest.format_version}, and this page reads only versions 2 and 3.`);
  const spec = manifest.text_spec ?? CLIP_TEXT, definition = await (await read("tokenizer.json")).json();
  // The page follows the same tokenizers as the C library.
  if (!("tokenizer.bin" in manifest.files))
    throw new Error(`This page cannot follow the bundle's ${definition.model.type} tokenizer.`);
  const image = await session("image.onnx"), text = await session("text.onnx");
  const lookup = await session("lookup.onnx");
  const words = "words.txt" in manifest.files ? await (await read("words.txt")).text() : "";
  const tokenize = tokenizer(definition, spec, speller(words));
  const table = new Int8Array(await bytes("tokens.i8")), width = manifest.text.inputs[0].shape[2];
  const rows = "token_rows.u16" in manifest.files ? new Uint16Array(await bytes("token_rows.u16")) : null;
  const encode = encoder(await bytes("codebook.bin"), await bytes("codebook.u8"));

  async function embedPixels(pixels) {
    const { embedding } = await image.run({ pixels: new Tensor(pixels, manifest.image.inputs[0].shape) });
    return unitVector(embedding.data, manifest.image);
  }

  async function embedText(sentence) {
    const ids = tokenize(sentence), tokens = new Int8Array(spec.length * width);
    for (let i = 0; i < spec.length; i++) {
      const id = ids[i] ?? spec.pad_id, row = rows ? rows[id] : id;
      tokens.set(table.subarray(row * width, (row + 1) * width), i * width);
    }
    const { embedding } = await text.run({
      tokens: new Tensor(tokens, [1, spec.length, width]),
      mask: new Tensor(new Uint8Array(spec.length).fill(1, 0, ids.length), [1, spec.length]),
    });
    return unitVector(embedding.data, manifest.text);
  }

  /** The best `k` of a list of codes, as { row, score }. */
  async function search(query, codes, k) {
    const hits = [], size = manifest.codebook.code_bytes;
    for (let first = 0; first < codes.length; first += BATCH) {
      const batch = codes.slice(first, first + BATCH), block = new Uint8Array(batch.length * size);
      batch.forEach((code, i) => block.set(code, i * size));
      const found = await lookup.run({
        query: new Tensor(query),
        codes: new Tensor(block, [batch.length, size]),
        k: new Tensor(BigInt64Array.of(BigInt(k))),
      });
      found.scores.data.forEach((score, i) => hits.push({ row: first + Number(found.rows.data[i]), score }));
    }
    return hits.sort((a, b) => b.score - a.score).slice(0, k);
  }

  return { manifest, spec, read, tokenize, embedPixels, embedText, encode, search };
}
