# Text that the C library cleans as Python does.
AWKWARD = [
    "",
    " \t\n ",
    "!",
    "wow!!! a dog!",
    "A DOG'S life isn't what they've said, we'll see: 1234.50",
    "the child’s “first” birthday",
    "Crème brûlée, naïve façade, Ångström, İstanbul, STRAẞE",
    "ΟΔΟΣ ΣΟΦΙΑΣ и собака",
    "東京タワーの夜景 한국어 ｆｕｌｌ　ｗｉｄｔｈ ﬁne",
    "🐶 on a 🏖️ with 👩‍👩‍👧 🇯🇵",
    "non\u00a0breaking\u2003space\r\nand ½ of x²",
    "supercalifragilisticexpialidocious" * 30,
    "one two three " * 100,
    "Piza, a recipt; 2screnshots'red kittne-girafe ketlé qzxjvw",
    "a " * 70 + "piza " * 12,
]
# Text that only Python cleans.
REPAIRED = [
    "fish &amp; chips &amp;amp; peas &lt;b&gt; &#233; &nbsp;",
    "cafÃ© â€œquotedâ€\x9d",
    "cafe\u0301 de\u0301compose\u0301",
    "\x1b[31mred\x1b[0m \x00 nul",
    "a lone \ud83d surrogate",
    "the <end_of_text> marker",
]
