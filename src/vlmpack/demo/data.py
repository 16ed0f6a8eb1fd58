"""Generated charts and shapes, with questions whose answers are true of the pictures."""

import io
from collections import Counter
from collections.abc import Callable
from itertools import combinations
from random import Random
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SHAPES = ("circle", "square", "triangle")
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug")

Exchange = tuple[str, str]
Scene = Callable[[Random, Image.Image], list[Exchange]]
_MOST_EXCHANGES = 16  # so that every sample fits the demo's rows


def demo_records(count: int) -> list[dict[str, Any]]:
    """Records in the_cauldron's layout. As in real sets, most are short and a few are long."""
    random = Random(0)
    return [_record(random) for _ in range(count)]


def _record(random: Random) -> dict[str, Any]:
    images, exchanges = [], []
    pictures = random.choices((0, 1, 2, 3), weights=(1, 14, 3, 1))[0]
    for number in range(1, pictures + 1):
        image = Image.new("RGB", (random.randint(160, 400), random.randint(110, 260)), "white")
        scene: Scene = random.choice((_bar_chart, _shapes))
        which = f"Look at picture {number}. " if pictures > 1 else ""
        exchanges += [(which + question, answer) for question, answer in scene(random, image)]
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=1)
        images.append({"bytes": file.getvalue(), "path": None})
    exchanges = exchanges or [_sum(random) for _ in range(20)]
    asked = min(len(exchanges), max(1, round(random.lognormvariate(0.9, 0.9))))
    texts = [{"user": q, "assistant": a} for q, a in random.sample(exchanges, asked)]
    del texts[_MOST_EXCHANGES:]
    return {"images": images, "texts": texts}


def _bar_chart(random: Random, image: Image.Image) -> list[Exchange]:
    months = MONTHS[: random.randint(3, min(len(MONTHS), image.width // 32))]
    sales = dict(zip(months, random.sample(range(5, 100), len(months)), strict=True))
    draw = ImageDraw.Draw(image)
    slot, floor, colour = image.width / len(sales), image.height - 16, random.choice(COLOURS)
    for place, (month, value) in enumerate(sales.items()):
        top, middle = floor - value * (floor - 14) / 100, (place + 0.5) * slot
        draw.rectangle((middle - slot / 3, top, middle + slot / 3, floor), fill=colour)
        draw.text((middle, top - 2), str(value), fill="black", anchor="mb")
        draw.text((middle, floor + 3), month, fill="black", anchor="mt")
    best = max(sales, key=sales.__getitem__)
    listing = ", ".join(f"{value} in {month}" for month, value in sales.items())
    return [
        ("Describe the chart.", f"It has {len(sales)} {colour} bars. Sales were {listing}."),
        ("Which month is highest?", f"{best}, with {sales[best]}."),
        ("What is the total?", f"{' + '.join(map(str, sales.values()))} = {sum(sales.values())}."),
        *((f"What is the value for {month}?", f"{value}.") for month, value in sales.items()),
        *(
            (f"How far apart are {a} and {b}?", f"They differ by {abs(sales[a] - sales[b])}.")
            for a, b in combinations(months[:5], 2)
        ),
    ]


def _shapes(random: Random, image: Image.Image) -> list[Exchange]:
    draw = ImageDraw.Draw(image)
    cells = [
        (x, y) for x in range(4, image.width - 48, 50) for y in range(4, image.height - 48, 50)
    ]
    drawn = []
    for x, y in random.sample(cells, random.randint(2, min(len(cells), 9))):
        colour, shape = random.choice(COLOURS), random.choice(SHAPES)
        if shape == "triangle":
            draw.polygon([(x + 20, y), (x, y + 40), (x + 40, y + 40)], fill=colour)
        else:
            outline = draw.ellipse if shape == "circle" else draw.rectangle
            outline((x, y, x + 40, y + 40), fill=colour)
        drawn.append((colour, shape))
    colours, shapes = Counter(c for c, _ in drawn), Counter(s for _, s in drawn)
    listing = ", ".join(f"one {colour} {shape}" for colour, shape in drawn)
    return [
        ("What do you see?", f"There are {len(drawn)} shapes: {listing}."),
        *((f"How many {shape}s are there?", f"{shapes[shape]}.") for shape in SHAPES),
        *((f"Is any shape {c}?", "Yes." if colours[c] else "No.") for c in COLOURS),
    ]


def _sum(random: Random) -> Exchange:
    a, b = random.randint(10, 999), random.randint(10, 999)
    return f"What is {a} plus {b}?", f"{a} + {b} = {a + b}."
