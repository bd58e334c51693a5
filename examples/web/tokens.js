// A sentence to token ids, by CLIP's or Gemma's byte-pair encoding: docs/bundle.md, "A text".

/** The `text_spec` of a manifest that has none. */
export const CLIP_TEXT = { length: 77, cleaning: ["repair", "spaces", "lower"], pad_id: 0 };
const MOST_CHARACTERS = 10000;
const WORDS = /'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+/giu;
const SPACES = /[\p{White_Space}\x1c-\x1f]+/u;

let spare = 256;
const SYMBOLS = Array.from({ length: 256 }, (_, byte) => {
  const prints = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  return String.fromCharCode(prints ? byte : spare++);
});

function unescapeHtml(text) {
  // With no "<" left there are no tags, so the parser only reads the entities.
  return new DOMParser().parseFromString(text.replaceAll("<", "&lt;"), "text/html").body.textContent;
}

const STEPS = {
  repair: (text) => unescapeHtml(unescapeHtml(text))
    .replace(/[\ufb00-\ufb06\uff01-\uffef]/g, (character) => character.normalize("NFKC"))
    .replace(/[\u02bc\u2018-\u201b]/g, "'")
    .replace(/[\u201c-\u201f]/g, '"')
    .replace(/[\0-\x08\x0b\x0e-\x1f\x7f\u206a-\u206f\ufeff\ufff9-\ufffc]/g, "")
    .normalize("NFC"),
  spaces: (text) => text.split(SPACES).filter(Boolean).join(" "),
  lower: (text) => text.toLowerCase(),
  underscores: (text) => text.replaceAll("_", " "),
  punctuation: (text) => text.replace(/[!-/:-@[-`{-~]/g, ""),
};

export function clean(text, { cleaning }) {
  const trimmed = cleaning.includes("spaces") ? text.trimStart() : text;
  const first = [...trimmed].slice(0, MOST_CHARACTERS).join("");
  return cleaning.reduce((cleaned, step) => STEPS[step](cleaned), first);
}

const bytesOf = (text) => [...new TextEncoder().encode(text)];

/** The words of a text, each as the symbols that CLIP's merges start from. */
function clipWords(text) {
  return (text.match(WORDS) ?? []).map((word) => {
    const symbols = bytesOf(word).map((byte) => SYMBOLS[byte]);
    return symbols.with(-1, `${symbols.at(-1)}</w>`);
  });
}

/** Gemma merges across the whole text. A character that is no token is spelt in bytes. */
function gemmaWords(text, ids) {
  const byteToken = (byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`;
  const spell = (character) => (ids.has(character) ? character : bytesOf(character).map(byteToken));
  return [[...text.replaceAll(" ", "▁")].flatMap(spell)];
}

/** Join the best-ranked pair of `symbols`, the leftmost of equals, until no pair merges. */
function merge(symbols, ranks) {
  const rankAt = (i) => (i + 1 < symbols.length ? ranks.get(`${symbols[i]} ${symbols[i + 1]}`) : null) ?? Infinity;
  const found = symbols.map((_, i) => rankAt(i));
  while (symbols.length > 1) {
    let best = 0;
    for (let i = 1; i < found.length; i++) if (found[i] < found[best]) best = i;
    if (found[best] === Infinity) break;
    symbols.splice(best, 2, symbols[best] + symbols[best + 1]);
    found.splice(best, 2, rankAt(best));
    if (best > 0) found[best - 1] = rankAt(best - 1);
  }
  return symbols;
}

/** The tokens that go before and after a text. Gemma may have none before. */
function markers({ cls, sep, single }) {
  return single ? single.flatMap((part) => part.SpecialToken?.id ?? []) : [cls[0], sep[0]];
}

/** From the contents of tokenizer.json, a function from a sentence to its ids, without padding. */
export function tokenizer({ model, added_tokens, post_processor }, spec, mend = (text) => text) {
  const ids = new Map(Object.entries(model.vocab));
  const ranks = new Map(model.merges.map((pair, rank) => [[pair].flat().join(" "), rank]));
  const words = model.byte_fallback ? gemmaWords : clipWords;
  const start = markers(post_processor), end = start.pop();
  const longestFirst = added_tokens.map(({ content }) => content).sort((a, b) => b.length - a.length);
  const added = new RegExp(`(${longestFirst.map((token) => token.replace(/[$(-+.?[-^{-}]/g, "\\$&")).join("|")})`);

  return (text) => {
    // Every second part is an added token, which stays whole.
    const body = mend(clean(text, spec)).split(added)
      .flatMap((part, i) => (i % 2 ? part : words(part, ids).flatMap((symbols) => merge(symbols, ranks))));
    return [...[...start, ...body].slice(0, spec.length - 1), end].map((piece) => ids.get(piece));
  };
}
