// Mend typos by a bundle's words.txt: docs/bundle.md, "A text".

const MOST_WORDS = 77;
const LETTERS = [..."abcdefghijklmnopqrstuvwxyz"];

/** What a word becomes if a letter is left out, added or changed, or two are swapped. */
function* neighbours(word) {
  for (let at = 0; at <= word.length; at++) {
    const before = word.slice(0, at), after = word.slice(at);
    yield before + after.slice(1);
    yield before + after.slice(1, 2) + after.slice(0, 1) + after.slice(2);
    for (const letter of LETTERS) yield* [before + letter + after, before + letter + after.slice(1)];
  }
}

/** From the text of words.txt, a function that mends a cleaned sentence. */
export function speller(words) {
  const ranks = new Map(words.split("\n").filter(Boolean).map((word, rank) => [word, rank]));
  function mendWord(word) {
    if (!/^[a-z]{4,24}$/.test(word) || ranks.has(word)) return word;
    const known = [...neighbours(word)].filter((other) => ranks.has(other));
    return known.sort((a, b) => ranks.get(a) - ranks.get(b))[0] ?? word;
  }
  return (text) => {
    let count = 0;
    return text.replace(/\p{L}+/gu, (word) => (count++ < MOST_WORDS ? mendWord(word) : word));
  };
}
