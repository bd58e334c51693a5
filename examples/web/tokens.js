// A sentence to CLIP's token ids: docs/bundle.md, "A text".

export const CONTEXT = 77;
const START = 49406, END = 49407, MOST_CHARACTERS = 10000;
const WORDS = /'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+/gu;

let spare = 256;
const SYMBOLS = Array.from({ length: 256 }, (_, byte) => {
  const prints = (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  return String.fromCharCode(prints ? byte : spare++);
});

function unescapeHtml(text) {
  // With no "<" left there are no tags, so the parser only reads the entities.
  return new DOMParser().parseFromString(text.replaceAll("<", "&lt;"), "text/html").body.textContent;
}

export function clean(text) {
  return unescapeHtml(unescapeHtml(text.trimStart().slice(0, MOST_CHARACTERS)))
    .replace(/[\ufb00-\ufb06\uff01-\uffef]/g, (character) => character.normalize("NFKC"))
    .replace(/[\u02bc\u2018-\u201b]/g, "'")
    .replace(/[\u201c-\u201f]/g, '"')
    .replace(/[\0-\x08\x0b\x0e-\x1f\x7f\u206a-\u206f\ufeff\ufff9-\ufffc]/g, "")
    .normalize("NFC")
    .replace(/\s+/g, " ")
    .trim()
    .toLowerCase();
}

/** From the contents of tokenizer.json, a function from a sentence to its ids, without padding. */
export function tokenizer({ model: { vocab, merges } }) {
  const ranks = new Map(merges.map((pair, rank) => [pair, rank]));

  function pieces(word) {
    const symbols = Array.from(new TextEncoder().encode(word), (byte) => SYMBOLS[byte]);
    symbols[symbols.length - 1] += "</w>";
    const rankAt = (i) => ranks.get(`${symbols[i]} ${symbols[i + 1]}`) ?? Infinity;
    for (;;) {
      let best = Infinity;
      for (let i = 0; i + 1 < symbols.length; i++) best = Math.min(best, rankAt(i));
      if (best === Infinity) return symbols;
      for (let i = 0; i + 1 < symbols.length; i++)
        if (rankAt(i) === best) symbols.splice(i, 2, symbols[i] + symbols[i + 1]);
    }
  }

  return (text) => {
    const ids = (clean(text).match(WORDS) ?? []).flatMap(pieces).map((piece) => vocab[piece]);
    return [START, ...ids.slice(0, CONTEXT - 2), END];
  };
}
