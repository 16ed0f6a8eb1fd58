"""Hashes of the ways a sample begins, by which a split finds one prompt or one beginning."""

import unicodedata

import xxhash

from vlmpack.sample import Sample

_LEAST_BYTES = 256  # of a document's beginning


def beginnings(sample: Sample, content: int) -> list[int]:
    """A hash of the conversation up to each turn, or of a document up to doubling lengths.

    The list stops at the first image or video, as that links samples by itself. It then ends with
    `content`, the hash of the whole sample, or is empty if nothing came before.
    """
    state, found = xxhash.xxh3_64(), list[int]()
    for turn in sample.turns:
        if not all(isinstance(part, str) for part in turn.parts):
            return found and [*found, content]
        text = unicodedata.normalize("NFKC", turn.text).strip().encode(errors="surrogatepass")
        if sample.is_document:
            doublings = (max(len(text) - 1, 0) // _LEAST_BYTES).bit_length()
            ends = [_LEAST_BYTES << n for n in range(doublings)]
            found += [xxhash.xxh3_64_intdigest(text[:end]) for end in ends]
        else:
            # Reasoning is left out, as later steps of an agent often lack that of earlier ones.
            text += b"\xfc%a\xfd%a" % (turn.role, [call[:2] for call in turn.tool_calls])
        state.update(text)
        if turn.role != "system":
            found.append(state.intdigest())
    return found
