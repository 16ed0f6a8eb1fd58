"""From drafts with markers in their text to turns with their images in place."""

from vlmpack.errors import BadRecordError
from vlmpack.sample import DOCUMENT, ImageRef, MediaRef, Turn
from vlmpack.sources.records.account import PASSED_OVER, Account
from vlmpack.sources.records.markers import MARKER, Markers
from vlmpack.sources.records.media_settings import with_settings
from vlmpack.sources.records.turns import LEFT_OUT, DraftTurn, Slot, Thought
from vlmpack.sources.records.values import brief


def place_images(
    drafts: list[DraftTurn], images: list[ImageRef], account: Account, *, numbered: bool
) -> tuple[tuple[Turn, ...], int]:
    """Fill the slots. Other images go first in the first user turn, and their count is returned."""
    others = [part for draft in drafts for part in draft.parts if type(part) is not str]
    slots = [part for part in others if isinstance(part, Slot)]
    order = _order(slots, len(images), account, numbered=numbered) if slots else []
    used = set(order)
    unplaced = [image for at, image in enumerate(images) if at not in used]
    # Some files name each image twice, in the message and in a column.
    if unplaced and (slots or images != [part for part in others if isinstance(part, ImageRef)]):
        drafts = _with_images_first(drafts, unplaced)
    else:
        unplaced = []
    placed = iter(order)
    turns = []
    for draft in drafts:
        parts: list[str | MediaRef] = []
        reasoning = ""
        for part in draft.parts:
            if isinstance(part, Slot):
                parts.append(with_settings(images[next(placed)], part.settings))
            elif isinstance(part, Thought):
                reasoning += part.text
            elif part != "":
                parts.append(part)
        turns.append(
            Turn(
                role=draft.role,
                parts=tuple(parts),
                weight=draft.weight,
                reasoning=reasoning,
                tool_calls=draft.tool_calls,
                name=draft.name,
                call_id=draft.call_id,
            )
        )
    if turns and turns[-1].role == LEFT_OUT:
        turns.pop()
    return tuple(turns), len(unplaced)


def take_marked_images(drafts: list[DraftTurn]) -> list[ImageRef]:
    """Take the image parts out of each turn that also has a marker for every one of them."""
    images: list[ImageRef] = []
    for draft in drafts:
        own = [part for part in draft.parts if isinstance(part, ImageRef)]
        if own and len(own) == sum(isinstance(p, Slot) and p.in_text for p in draft.parts):
            draft.parts = [part for part in draft.parts if not isinstance(part, MediaRef)]
            images += own
    return images


def check_answer_markers(
    drafts: list[DraftTurn],
    unplaced: int,
    markers: Markers,
    account: Account,
    *,
    listed: bool,
    is_side: bool,
) -> None:
    """Refuse a record whose images are used up only if the markers in its answers count."""
    found = list(markers.in_answers(drafts))
    # The other side of a pair may have the rest.
    if not (len(found) == unplaced or (is_side and 0 < len(found) < unplaced)):
        return
    text = found[0].string
    # Beside a lone image, which often has no marker, one within a sentence may be just a word.
    if not listed and text[: found[0].start()].strip() and text[found[0].end() :].strip():
        account.notice(
            MARKER,
            "An answer has a marker, which is trained on as text. The image is in the question.",
            brief(text),
        )
        return
    raise BadRecordError(
        "image in an answer",
        f"{unplaced} image(s) have a marker only in an answer, {brief(text)}, and only text can be "
        f"trained on. If they belong to a question, move their {MARKER} markers there.",
    )


def _order(slots: list[Slot], count: int, account: Account, *, numbered: bool) -> list[int]:
    """Which image each slot gets: the one with its number, or else the next that has no number."""
    if not numbered:
        order, given = list(range(len(slots))), [slot.number for slot in slots]
        # Where there is an image for each part, an index that repeats is counted within its turn.
        if None not in given and len(set(given)) in (len(given), count):
            indexes = [number or 0 for number in given]
            first = int(count in indexes and 0 not in indexes)
            order = [index - first for index in indexes]
    else:
        first = 0 if Slot(0, in_text=True) in slots else 1
        wanted = [None if s.number is None else s.number - first * s.in_text for s in slots]
        free = (i for i in range(count + len(slots)) if i not in wanted)
        order = [next(free) if index is None else index for index in wanted]
    if order and not 0 <= min(order) <= max(order) < count:
        highest = f", numbered up to {max(order) + 1}" if max(order) >= len(slots) else ""
        unread = [path for path, use in account.uses.items() if use == PASSED_OVER]
        hint = f"These fields were not read: {brief(unread)}. " if unread else ""
        raise BadRecordError(
            "marker mismatch",
            f"it has {len(slots)} {MARKER} marker(s) or image slot(s){highest}, and {count} "
            f"image(s) to fill them. {hint}Add the missing images, or list the fields that hold "
            "them with columns={'image': [...]}.",
        )
    return order


def _with_images_first(drafts: list[DraftTurn], images: list[ImageRef]) -> list[DraftTurn]:
    for draft in drafts:
        if draft.role in ("user", DOCUMENT):
            draft.parts = [*images, *draft.parts]
            return drafts
    at = next((at for at, draft in enumerate(drafts) if draft.role != "system"), len(drafts))
    return [*drafts[:at], DraftTurn("user", [*images]), *drafts[at:]]
