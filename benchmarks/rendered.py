"""Draw screenshots, documents and receipts, which phones are full of and photo data sets lack."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from clipdiet.data.prompts import subjects
from clipdiet.teachers.clip_tokenizer import whole_words

PHONE, DESKTOP, PAGE = (540, 1170), (1280, 800), (620, 877)


@cache
def font(family: str, size: int) -> ImageFont.FreeTypeFont:
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return ImageFont.truetype(folder / f"{family}.ttf", size)


class Canvas:
    """One picture in the making, with its colours, its font and its random numbers."""

    def __init__(
        self, size: tuple[int, int], rng: np.random.Generator, photos: Sequence[Path], dark: bool
    ) -> None:
        self.rng, self.photos = rng, photos
        self.paper, self.ink = ((22, 24, 28), (230,) * 3) if dark else ((252,) * 3, (25,) * 3)
        self.faint = (52, 55, 60) if dark else (228, 229, 233)
        self.accent = self.colour()
        self.family = self.one(["DejaVuSans", "DejaVuSans", "cmss10"])
        self.image = Image.new("RGB", size, self.paper)
        self.draw = ImageDraw.Draw(self.image)
        self.width, self.height = size

    def number(self, low: float, high: float) -> int:
        return int(self.rng.integers(low, high))

    def one(self, choices: Sequence):
        return choices[self.number(0, len(choices))]

    def colour(self) -> tuple[int, ...]:
        return tuple(self.rng.permutation([self.number(0, 70), self.number(60, 200), 215]).tolist())

    def word(self) -> str:
        return self.one(subjects()["things"]).capitalize()

    def words(self, most: int) -> str:
        text = " ".join(self.one(_common_words()) for _ in range(1 + most // 4))
        return text[:most].rstrip().capitalize()

    def text(self, x: int, y: int, text: str, size: int, fill=None, anchor: str = "la") -> None:
        self.draw.text((x, y), text, fill or self.ink, font(self.family, size), anchor)

    def paragraph(self, x: int, y: int, width: int, lines: int, size: int) -> int:
        for line in range(lines):
            share = 1 if line + 1 < lines else self.rng.uniform(0.3, 1)
            self.text(x, y, self.words(int(share * width / size * 1.9)), size)
            y += int(1.45 * size)
        return y + size

    def photo(self, x: int, y: int, width: int, height: int) -> None:
        with Image.open(self.one(self.photos)) as photo:
            self.image.paste(ImageOps.fit(photo.convert("RGB"), (width, height)), (x, y))

    def phone_bars(self) -> None:
        self.draw.rectangle(
            (0, 0, self.width, 130), self.one([self.accent, self.faint, self.paper])
        )
        self.text(28, 14, f"{self.number(1, 13)}:{self.number(10, 60)}", 22)
        self.draw.rounded_rectangle((470, 18, 510, 36), 5, self.ink)
        for bar in range(4):
            self.draw.rectangle((415 + 8 * bar, 31 - 4 * bar, 420 + 8 * bar, 36), self.ink)
        self.text(28, 72, f"<  {self.word()}", 30)
        self.draw.rectangle((0, 1070, *PHONE), self.paper)
        for x in range(50, 500, 100):
            self.draw.rounded_rectangle((x, 1090, x + 34, 1124), 10, None, self.ink, 3)
        self.draw.rounded_rectangle((180, 1150, 360, 1157), 4, self.ink)

    def window_bars(self) -> None:
        self.draw.rectangle((0, 0, self.width, 70), self.faint)
        for at, colour in enumerate(("#ff5f57", "#febc2e", "#28c840")):
            self.draw.ellipse((14 + 22 * at, 10, 28 + 22 * at, 24), colour)
        self.draw.rounded_rectangle((110, 36, 1150, 62), 12, self.paper)
        self.text(130, 40, f"www.{self.word().lower()}.example", 14)


@cache
def _common_words() -> list[str]:
    return list(whole_words())[:600]


def chat(c: Canvas) -> None:
    y = 150
    while y < 1000:
        width, lines, own = c.number(150, 390), c.number(1, 4), c.rng.random() < 0.5
        x = 520 - width if own else 20
        c.draw.rounded_rectangle(
            (x, y, x + width, y + 24 + 29 * lines), 20, c.accent if own else c.faint
        )
        y = c.paragraph(x + 14, y + 11, width - 45, lines, 20) + c.number(6, 30)
    c.phone_bars()


def settings(c: Canvas) -> None:
    step = c.number(66, 115)
    for y in range(150, 1060, step):
        c.draw.rounded_rectangle((24, y, 68, y + 44), c.one([10, 22]), c.colour())
        c.text(88, y + 4, c.words(c.number(8, 24)), 23)
        if step > 90:
            c.text(88, y + 38, c.words(40), 16, "grey")
        elif c.rng.random() < 0.5:
            c.draw.rounded_rectangle((455, y + 6, 515, y + 38), 16, c.accent)
        c.draw.line((88, y + step - 11, 540, y + step - 11), c.faint, 2)
    c.phone_bars()


def feed(c: Canvas) -> None:
    y = 150
    while y < 1000:
        c.draw.ellipse((20, y, 66, y + 46), c.colour())
        c.text(80, y + 8, c.word(), 22)
        height = c.number(220, 480)
        c.photo(0, y + 60, 540, height)
        y = c.paragraph(20, y + 76 + height, 480, c.number(1, 5), 19)
    c.phone_bars()


def web_page(c: Canvas) -> None:
    c.draw.rectangle((0, 70, 1280, 130), c.one([c.accent, c.paper]))
    for x in range(60, 1100, 180):
        c.text(x, 88, c.word(), 18)
    left, y = c.number(60, 300), 170
    for line in range(12 if left > 200 else 0):
        c.text(30, y + 36 * line, c.word(), 15, c.accent)
    if c.rng.random() < 0.6:
        c.photo(900, y, 340, c.number(200, 420))
    while y < 780:
        c.text(left, y, c.words(28), c.number(22, 38))
        y = c.paragraph(left, y + 54, 850 - left, c.number(2, 8), 15)
    c.window_bars()


def code(c: Canvas) -> None:
    c.family, colours, indent = "DejaVuSansMono", [c.ink, c.ink, c.colour(), c.colour()], 0
    for number, y in enumerate(range(84, 800, 22)):
        c.text(14, y, str(number + 1), 15, "grey")
        indent = int(np.clip(indent + c.number(-1, 2), 0, 4))
        x = 70 + 36 * indent
        for _ in range(c.number(0, 8)):
            piece = c.word().lower().replace(" ", "_") + c.one(["(", ") ", " = ", ", ", ".", ": "])
            c.text(x, y, piece, 15, c.one(colours))
            x += 9 * len(piece)
    c.window_bars()


def table(c: Canvas, top: int, rows: int, margin: int) -> int:
    columns = np.linspace(margin, c.width - margin, c.number(4, 4 + c.width // 160)).astype(int)
    for row in range(rows):
        y = top + 26 * row
        for at, (left, right) in enumerate(pairwise(columns)):
            c.draw.rectangle((left, y, right, y + 26), None if row else c.faint, "grey")
            c.text(left + 5, y + 5, f"{c.rng.uniform(0, 900):.2f}" if row and at else c.word(), 12)
    return top + 26 * rows + 24


def spreadsheet(c: Canvas) -> None:
    table(c, 90, 27, 10)
    c.window_bars()


def document(c: Canvas) -> None:
    c.family = c.one(["DejaVuSerif", "STIXGeneral", "DejaVuSans", "cmr10"])
    margin, size = c.number(45, 80), c.number(10, 14)
    title = c.one(["Invoice", "Report", "Agreement", "Application form", "Notice", c.words(24)])
    c.text(margin, 60, title, c.number(18, 30), c.one([c.ink, c.accent]))
    y = 125
    while y < 720:
        if c.rng.random() < 0.2:
            y = table(c, y, c.number(2, 7), margin)
        else:
            y = c.paragraph(margin, y, c.width - 2 * margin, c.number(2, 8), size)


def receipt(c: Canvas) -> None:
    c.family = c.one(["DejaVuSansMono", "cmtt10"])
    c.text(170, 30, f"{c.word().upper()} {c.one(['MARKET', 'CAFE', 'STORE'])}", 22, anchor="ma")
    c.text(
        170,
        66,
        f"{c.number(1, 29):02}/{c.number(1, 13):02}  No. {c.number(1, 9999)}",
        14,
        anchor="ma",
    )
    prices = c.rng.uniform(0.5, 25, (c.height - 300) // 24)
    rows = [(f"{c.number(1, 4)} {c.word().upper()}", price) for price in prices]
    for at, (item, price) in enumerate([*rows, ("TOTAL", prices.sum()), ("TAX", prices.sum() / 9)]):
        y = 110 + 24 * at + 16 * (at >= len(rows))
        c.text(22, y, item, 15)
        c.text(318, y, f"{price:.2f}", 15, anchor="ra")
    c.text(170, c.height - 110, "THANK YOU", 16, anchor="ma")
    for x in range(60, 280, 5):
        c.draw.rectangle((x, c.height - 75, x + c.number(0, 4), c.height - 30), c.ink)


def chart(c: Canvas) -> None:
    figure = Figure((c.width / 100, c.height / 100), 100)
    axes, values = figure.subplots(), c.rng.uniform(1, 10, c.number(3, 7))
    labels, kind = [c.word() for _ in values], c.number(0, 3)
    if kind == 0:
        axes.bar(labels, values, color=np.array(c.accent) / 255)
    elif kind == 1:
        axes.pie(values, labels=labels)
    else:
        axes.plot(c.rng.normal(size=(40, c.number(1, 4))).cumsum(0))
    axes.set_title(c.words(30))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    c.image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def photographed(c: Canvas) -> Image.Image:
    """The paper askew on a table, in uneven light."""
    size = c.width, c.height
    margins = c.rng.uniform(-0.02, 0.16, (4, 2)) * max(size) + (
        max(0, c.height - 1.5 * c.width) / 2,
        0,
    )
    corners = np.array([(0, 0), (0, 1), (1, 1), (1, 0)])
    quad = (corners * size + (2 * corners - 1) * margins).ravel().tolist()
    paper = c.image.convert("RGBA").transform(
        (600, 800), Image.Transform.QUAD, quad, Image.Resampling.BILINEAR
    )
    grain = c.rng.normal(c.number(40, 190), 12, (c.one([6, 60, 200]), 60, 1)) * (1, 0.85, 0.7)
    scene = Image.fromarray(grain.clip(0, 255).astype(np.uint8)).resize(paper.size)
    scene.paste(paper, mask=paper)
    light = Image.fromarray(c.rng.uniform(0.65, 1, (2, 2)).astype("f4")).resize(paper.size)
    lit = np.asarray(scene) * np.asarray(light)[..., None] * c.rng.uniform(0.93, 1, 3)
    return Image.fromarray(lit.clip(0, 255).astype(np.uint8)).filter(ImageFilter.GaussianBlur(0.6))


KINDS: dict[Callable[[Canvas], None], tuple[int, int] | None] = {
    **dict.fromkeys((chat, settings, feed), PHONE),
    **dict.fromkeys((web_page, code, spreadsheet), DESKTOP),
    document: PAGE,
    receipt: None,
    chart: (700, 500),
}


CAPTIONS = {
    chat: ("screenshot", "a screenshot of a chat", "text messages"),
    settings: ("screenshot", "a screenshot of a phone", "a list in an app"),
    feed: ("screenshot", "a screenshot of a phone", "a post on social media"),
    web_page: ("screenshot", "a screenshot of a website", "web page"),
    code: ("screenshot", "a screenshot of source code", "code in an editor"),
    spreadsheet: ("screenshot", "spreadsheet", "a table of numbers"),
    document: ("document", "a page of printed text", "paperwork"),
    receipt: ("receipt", "a receipt from a shop", "a bill"),
    chart: ("chart", "a graph of some data"),
}


def render(folder: Path, count: int, photos: Sequence[Path], seed: int = 0) -> Path:
    """Fill `folder` with so many captioned pictures. Some show one of `photos`."""
    folder.mkdir(parents=True, exist_ok=True)
    kinds = [*KINDS, document, receipt, web_page]
    for number in range(count):
        kind = kinds[number % len(kinds)]
        if (file := folder / f"{kind.__name__}-{number}.png").exists():
            continue
        rng = np.random.default_rng([seed, number])
        on_paper = kind in (document, receipt)
        size = KINDS[kind] or (340, int(rng.integers(420, 900)))
        dark = not on_paper and rng.random() < (0.8 if kind is code else 0.3)
        kind(canvas := Canvas(size, rng, photos, dark))
        picture = photographed(canvas) if on_paper and rng.random() < 0.6 else canvas.image
        file.with_suffix(".txt").write_text("\n".join(CAPTIONS[kind]), "utf-8")
        picture.resize((448, 448), Image.Resampling.LANCZOS).save(file, compress_level=1)
    return folder
