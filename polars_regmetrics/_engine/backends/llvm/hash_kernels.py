"""The kernels of a hash table, which find or add the slot of each row's keys.

A large table hashes a batch in a first pass, so that the second can prefetch the slots of later
rows. A slot holds a tag and the id, then each key's words. A string's words are its Arrow view, but
for a long string the second is its offset in the table's arena.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import batched, compress
from typing import NamedTuple

import polars as pl

from polars_regmetrics._engine.backends.llvm import jit
from polars_regmetrics._engine.backends.query import UnsupportedScanError

# The own arguments. `IDS` holds the hashes, which the ids replace. The two counts are updated.
IDS, SLOTS, MASK, FIRST_ROWS, ARENA, CAPACITY, ARENA_SIZE, COUNT, ARENA_USED = range(9)

_WORD_COUNT = 9
_MAX_KEY_COUNT = 30
_MAX_INLINE_LENGTH = 12
_UNROLLED_LENGTH = 32
_MULTIPLIER = 0x2545F4914F6CDD1D
_SEED = 0x1E3779B97F4A7C15


def _build_word_loop(name: str, step: str) -> str:
    """Return a function that folds `step` over a string of 8 or more bytes, a `%word` at a time."""
    return f"""
define internal i64 @{name}(ptr %text, ptr %other, i64 %length) {{
entry:
%last = sub i64 %length, 8
br label %loop
loop:
%index = phi i64 [0, %entry], [%next, %loop]
%state = phi i64 [0, %entry], [%result, %loop]
%has_next = icmp ult i64 %index, %last
%offset = select i1 %has_next, i64 %index, i64 %last
%address = getelementptr i8, ptr %text, i64 %offset
%other_address = getelementptr i8, ptr %other, i64 %offset
%word = load i64, ptr %address, align 1
{step}
%next = add i64 %index, 8
br i1 %has_next, label %loop, label %exit
exit:
ret i64 %result
}}"""


_HASH_TEXT = _build_word_loop(
    "hash_text",
    f"%mixed = xor i64 %state, %word\n%product = mul i64 %mixed, {_MULTIPLIER}\n"
    "%high = lshr i64 %product, 32\n%result = xor i64 %product, %high",
)
_COMPARE_TEXT = _build_word_loop(
    "compare_text",
    "%other_word = load i64, ptr %other_address, align 1\n"
    "%difference = xor i64 %word, %other_word\n%result = or i64 %state, %difference",
)
_COPY_TEXT = _build_word_loop(
    "copy_text", "store i64 %word, ptr %other_address, align 1\n%result = or i64 0, 0"
)


class _StringKey(NamedTuple):
    """The registers of one row's string in the column at index `column`."""

    column: int
    length: str
    is_long: str
    location: str
    """The second word of the view: inline bytes, or a buffer's index and an offset."""
    is_inline: bool


class _KeyEmitter:
    """Loads one row's keys as a `tag` and `words`. A string's second word is in `strings`."""

    def __init__(self, layouts: Sequence[jit.ColumnLayout]) -> None:
        if len(layouts) > _MAX_KEY_COUNT:
            raise UnsupportedScanError
        self.builder = builder = jit.LoopBuilder(_WORD_COUNT)
        self.words: list[str] = []
        self.strings: list[_StringKey] = []
        # The tag's other bits mark null keys. It is never 0, which marks an empty slot.
        self.tag, emit = str(1 << _MAX_KEY_COUNT), builder.emit_value
        for column, layout in enumerate(layouts):
            value, is_valid = builder.load_row(column, layout)
            if layout.dtype == pl.String:
                words = [emit(f"extractelement <2 x i64> {value}, i32 {i}") for i in (0, 1)]
            else:
                words = [builder.widen_integer(value, layout.element_type)]
            if layout.is_nullable:
                # The bytes under a null are arbitrary, so they must not be followed as an address.
                words = [emit(f"select i1 {is_valid}, i64 {word}, i64 0") for word in words]
                null_bit = emit(f"select i1 {is_valid}, i64 0, i64 {1 << column}")
                self.tag = emit(f"or i64 {self.tag}, {null_bit}")
            self.words.append(words[0])
            if layout.dtype == pl.String:
                length = emit(f"and i64 {words[0]}, {2**32 - 1}")
                is_long = emit(f"icmp ugt i64 {length}, {_MAX_INLINE_LENGTH}")
                self.strings.append(_StringKey(column, length, is_long, words[1], layout.is_inline))

    def load_text(self, key: _StringKey) -> str:
        """Return the address of a long string."""
        emit, buffers = self.builder.emit_value, self.builder.load_column_word(key.column, 3, "ptr")
        buffer = self.builder.load_element(
            buffers, emit(f"and i64 {key.location}, {2**32 - 1}"), "ptr"
        )
        return emit(f"getelementptr i8, ptr {buffer}, i64 {emit(f'lshr i64 {key.location}, 32')}")

    def load_text_words(self, text: str, length: str) -> list[str]:
        """Return overlapping words that cover a long string of up to `_UNROLLED_LENGTH` bytes."""
        emit = self.builder.emit_value
        last = emit(f"sub i64 {length}, 8")
        offsets = (emit(f"call i64 @llvm.umin.i64(i64 {last}, i64 {i})") for i in (8, 16))
        addresses = [emit(f"getelementptr i8, ptr {text}, i64 {x}") for x in (0, *offsets, last)]
        return [emit(f"load i64, ptr {address}, align 1") for address in addresses]

    def fold_product(self, first: str, second: str | int) -> str:
        """Return both halves of a 128-bit product combined, so each bit depends on all inputs."""
        emit = self.builder.emit_value
        factors = (emit(f"zext i64 {factor} to i128") for factor in (first, second))
        product = emit(f"mul i128 {', '.join(factors)}")
        halves = (product, emit(f"lshr i128 {product}, 64"))
        return emit(f"xor i64 {', '.join(emit(f'trunc i128 {half} to i64') for half in halves)}")

    def emit_by_length(
        self,
        key: _StringKey,
        inline: str,
        emit_short: Callable[[], str],
        emit_long: Callable[[], str],
    ) -> str:
        """Return `inline`, or the result for a string within or beyond the unrolled words."""
        builder = self.builder

        def emit_stored() -> str:
            is_short = builder.emit_value(f"icmp ule i64 {key.length}, {_UNROLLED_LENGTH}")
            return builder.emit_branches(is_short, emit_short, emit_long)

        return (
            inline
            if key.is_inline
            else builder.emit_branches(key.is_long, emit_stored, lambda: inline)
        )

    def mix_words(self, words: Iterable[str]) -> str:
        """Return the hash of `words`."""
        emit, digest = self.builder.emit_value, str(_SEED)
        for first, *others in batched(words, 2, strict=False):
            factor = emit(f"xor i64 {others[0]}, {_MULTIPLIER}") if others else _MULTIPLIER
            digest = self.fold_product(emit(f"xor i64 {digest}, {first}"), factor)
        return digest

    def hash_string(self, key: _StringKey) -> str:
        """Return a word that depends on all bytes of `key` beyond its prefix."""
        return self.emit_by_length(
            key,
            key.location,
            lambda: self.mix_words(self.load_text_words(self.load_text(key), key.length)),
            lambda: self.builder.emit_value(
                f"call i64 @hash_text(ptr {self.load_text(key)}, ptr null, i64 {key.length})"
            ),
        )

    def hash_row(self) -> str:
        """Return the hash of all keys."""
        return self.mix_words([*self.words, *map(self.hash_string, self.strings)])

    def compare_string(self, key: _StringKey, stored: str) -> str:
        """Return 0 if `key` equals the string of its length whose second word is `stored`."""
        emit, arena = self.builder.emit_value, self.builder.load_argument(ARENA, "ptr")
        other = emit(f"getelementptr i8, ptr {arena}, i64 {stored}")

        def compare_words() -> str:
            sides = (
                self.load_text_words(text, key.length) for text in (self.load_text(key), other)
            )
            return self.combine_differences(zip(*sides, strict=True))

        return self.emit_by_length(
            key,
            emit(f"xor i64 {key.location}, {stored}"),
            compare_words,
            lambda: emit(
                f"call i64 @compare_text(ptr {self.load_text(key)}, ptr {other}, i64 {key.length})"
            ),
        )

    def combine_differences(self, pairs: Iterable[tuple[str, ...]]) -> str:
        """Return 0 if the words of each of `pairs` are equal."""
        emit, difference = self.builder.emit_value, "0"
        for first, second in pairs:
            difference = emit(f"or i64 {difference}, {emit(f'xor i64 {first}, {second}')}")
        return difference


def _build_hash_module(layouts: Sequence[jit.ColumnLayout]) -> str:
    keys = _KeyEmitter(layouts)
    keys.builder.store_id(IDS, keys.hash_row())
    return keys.builder.build_module([_HASH_TEXT] * bool(keys.strings))


def _emit_insertion(keys: _KeyEmitter, fields: Sequence[str]) -> str:
    """Add a group and return its id, or leave the loop if the table or the arena is full."""
    builder = keys.builder
    emit, load = builder.emit_value, builder.load_argument
    count_address, used_address = (
        emit(f"getelementptr i64, ptr %arguments, i64 {i}") for i in (COUNT, ARENA_USED)
    )
    count, offsets = emit(f"load i64, ptr {count_address}"), [emit(f"load i64, ptr {used_address}")]
    for key in keys.strings:
        length = emit(f"select i1 {key.is_long}, i64 {key.length}, i64 0")
        offsets.append(emit(f"add i64 {offsets[-1]}, {length}"))
    builder.require_condition(emit(f"icmp ult i64 {count}, {load(CAPACITY, 'i64')}"), "%exit")
    builder.require_condition(
        emit(f"icmp ule i64 {offsets[-1]}, {load(ARENA_SIZE, 'i64')}"), "%exit"
    )

    def copy_text(key: _StringKey, offset: str) -> str:
        target = emit(f"getelementptr i8, ptr {load(ARENA, 'ptr')}, i64 {offset}")
        emit(f"call i64 @copy_text(ptr {keys.load_text(key)}, ptr {target}, i64 {key.length})")
        return offset

    values = [emit(f"or i64 {emit(f'shl i64 {keys.tag}, 32')}, {count}"), *keys.words]
    for key, offset in zip(keys.strings, offsets, strict=False):
        values.append(
            builder.emit_branches(
                key.is_long, partial(copy_text, key, offset), partial(str, key.location)
            )
        )
    stores = [
        *zip(values, fields, strict=True),
        ("%row", emit(f"getelementptr i64, ptr {load(FIRST_ROWS, 'ptr')}, i64 {count}")),
        (emit(f"add i64 {count}, 1"), count_address),
        (offsets[-1], used_address),
    ]
    builder.emit_lines(*(f"store i64 {value}, ptr {address}" for value, address in stores))
    return count


def _build_probe_module(
    layouts: Sequence[jit.ColumnLayout], slot_width: int, *, is_large: bool
) -> str:
    keys = _KeyEmitter(layouts)
    builder, word_count = keys.builder, 1 + len(keys.words)
    emit, load = builder.emit_value, builder.load_argument

    def list_fields(position: str) -> list[str]:
        index = emit(f"and i64 {position}, {load(MASK, 'i64')}")
        slot = emit(f"getelementptr [{slot_width} x i64], ptr {load(SLOTS, 'ptr')}, i64 {index}")
        field_count = word_count + len(keys.strings)
        return [emit(f"getelementptr i64, ptr {slot}, i64 {i}") for i in range(field_count)]

    if is_large:
        builder.prefetch_address(list_fields(builder.load_id(IDS, 2 * jit.PREFETCH_DISTANCE))[0])
        upcoming = list_fields(builder.load_id(IDS, jit.PREFETCH_DISTANCE))[word_count:]
        for field in compress(upcoming, (not key.is_inline for key in keys.strings)):
            word, size = emit(f"load i64, ptr {field}"), load(ARENA_SIZE, "i64")
            offset = emit(f"call i64 @llvm.umin.i64(i64 {word}, i64 {size})")
            builder.prefetch_address(
                emit(f"getelementptr i8, ptr {load(ARENA, 'ptr')}, i64 {offset}")
            )
    first_position = builder.load_id(IDS) if is_large else keys.hash_row()
    builder.emit_lines("br label %start_probe", "start_probe:", "br label %probe", "probe:")
    builder.emit_lines(
        f"%position = phi i64 [{first_position}, %start_probe], [%following, %collide]"
    )
    fields = list_fields("%position")
    header, *stored = (emit(f"load i64, ptr {field}") for field in fields)
    with builder.open_scope():
        pairs = [(emit(f"lshr i64 {header}, 32"), keys.tag), *zip(keys.words, stored, strict=False)]
        builder.require_condition(
            emit(f"icmp eq i64 {keys.combine_differences(pairs)}, 0"), "%miss"
        )
        for key, word in zip(keys.strings, stored[word_count - 1 :], strict=True):
            builder.require_condition(
                emit(f"icmp eq i64 {keys.compare_string(key, word)}, 0"), "%miss"
            )
        builder.store_id(IDS, header)
    builder.emit_lines("br label %latch", "collide:", "%following = add i64 %position, 1")
    builder.emit_lines("br label %probe", "miss:")
    builder.require_condition(emit(f"icmp eq i64 {header}, 0"), "%collide")
    builder.store_id(IDS, _emit_insertion(keys, fields))
    return builder.build_module([_HASH_TEXT, _COMPARE_TEXT, _COPY_TEXT] * bool(keys.strings))


def compute_slot_width(layouts: Sequence[jit.ColumnLayout]) -> int:
    """Return the number of words in a slot."""
    width = 1 + sum(1 + (layout.dtype == pl.String) for layout in layouts)
    return width + width % 2


@lru_cache(maxsize=256)
def build_kernels(layouts: tuple[jit.ColumnLayout, ...], *, is_large: bool) -> list[jit.Kernel]:
    """Compile the passes over key columns with `layouts`. Only the last can end early."""
    modules = [_build_hash_module(layouts)] if is_large else []
    modules.append(_build_probe_module(layouts, compute_slot_width(layouts), is_large=is_large))
    return list(map(jit.compile_kernel, modules))
