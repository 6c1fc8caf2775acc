/* How the decode kernel brings rows into shared memory: any layout, paged or not.
 *
 * A step's K or V is 128 lines of 128 bytes. A group of eight lanes copies one line in each of
 * eight turns. Few warps run, so the count of instructions here decides how soon loads start. */
#pragma once

#include "kernels/attention/decode_scheduler.cuh"
#include "kernels/attention/generic.cuh"

/* copy_async_if<16>, on Hopper under such a policy. `to` must not be a sum with a value that the
 * whole warp shares, but for a constant: ptxas 13.0 turns that into an illegal instruction. */
DEVICE void copy_async_with([[maybe_unused]] uint64_t policy, bool valid, uint32_t to,
                            const void *from) {
#if __CUDA_ARCH__ == 900
  asm volatile("{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
               "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, ignore, %3; }" ::"r"(to),
               "l"(from), "r"(static_cast<int>(valid)), "l"(policy)
               : "memory");
#else
  copy_async_if<16>(valid, to, from);
#endif
}

/* Like Rows, with a pitch that follows the record's dims. */
template <class Element>
struct PitchedRows {
  static constexpr int SIZE = sizeof(Element), CHUNK = 16 / SIZE, LINE = 8 * CHUNK;
  static constexpr int TURNS = 8, TURN_BYTES = 16 * DECODE_THREADS;
  static_assert(TURNS * TURN_BYTES == COVEY_DECODE_STEP_BYTES);
  uint32_t address;
  int pitch_shift;

  DEVICE uint32_t at(int row, int element) const {
    return address + (row << pitch_shift) + (element * SIZE ^ (row & 7) * 16);
  }

  /* What starts at a multiple of 8 rows, and of a line's elements. */
  DEVICE PitchedRows from(int row, int element = 0) const {
    return {address + (row << pitch_shift) + element * SIZE, pitch_shift};
  }

  /* Where the thread's chunk of the first turn lies. */
  DEVICE int own_row() const { return static_cast<int>(16 * threadIdx.x) >> pitch_shift; }
  DEVICE int own_element() const {
    return static_cast<int>((16 * threadIdx.x & ((1U << pitch_shift) - 1)) / SIZE);
  }
  DEVICE int rows_of_turn() const { return TURN_BYTES >> pitch_shift; }

  /* For any layout. start_of(row) is null for a row of zeros, and zeros follow its `length`. */
  template <class StartOf>
  DEVICE void load(int rows, int length, int64_t stride, StartOf start_of) const {
    const int element = own_element();
#pragma unroll 1
    for (int row = own_row(); row < rows; row += rows_of_turn()) {
      const Element *start = start_of(row);
      /* NOLINTNEXTLINE(*NullPointerArithm): a row of zeros is not read */
      Rows<Element>::load_chunk(at(row, element), start + element * stride, stride,
                                start ? length - element : 0);
    }
  }

  DEVICE void load_queries(Operands operands, const covey_attention_tile &tile, int rows) const {
    const covey_attention_record &record = operands.record;
    load((rows + 15) / 16 * 16, record.dim, record.q.dim_stride, [&](int at) {
      const Row row = row_in_record(record, tile, 0, at);
      const Element *start = operands.rows().row_start<const Element>(row.token, row.head);
      return at < rows && record.q.data ? start : nullptr;
    });
  }
};

/* Takes a tile's keys from the first, a step at a time. V follows K in shared memory. */
template <class Element>
class KeyLoader {
  using Operand = PitchedRows<Element>;
  static constexpr int SIZE = sizeof(Element), TURNS = Operand::TURNS;

public:
  bool has_met_bad_page = false;

  DEVICE KeyLoader(const covey_attention_table &table, const covey_attention_tile &of,
                   Operand first_stage, bool is_streamed)
      : operands(operands_of(table, of.sequence)), tile(of), pages(table, of), stage(first_stage),
        key(warp_uniform(of.keys.first)), end(warp_uniform(of.keys.end)),
        way(opaque(warp_uniform((covey_is_paged(&table) ? PAGED : 0) |
                                (operands.record.has_aligned_rows ? 0 : UNALIGNED)))),
        policy(cache_policy(is_streamed)), own_place(opaque(stage.address + 16 * threadIdx.x)),
        own_swizzle(opaque((stage.own_row() & 7) * 16)) {
    const int element = stage.own_element();
    const int token = is_paged() ? 0 : tile.sequence.first_key + key + stage.own_row();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      /* With pages, a lane finds the start of its group's line in one of the turns. */
      const Element *start = operands.columns(which).row_start<const Element>(token, tile.kv_head);
      starts[which] = opaque(reinterpret_cast<const char *>(
          start + (is_paged() ? element / Operand::LINE * Operand::LINE : element)));
    }
    tops[0] = opaque(element < operands.record.dim ? stage.own_row() : COVEY_ALL_KEYS);
    tops[1] = opaque(element < operands.record.v_dim ? stage.own_row() : COVEY_ALL_KEYS);
  }

  /* Of the first two steps. L2 is coherent, so this may come before the previous kernel ends. */
  DEVICE void prefetch() const {
    if (way != 0) return;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int which = at % 2, rows = (at / 2 * TURNS + own_turn()) * stage.rows_of_turn();
      if (tops[which] + rows < end - key) prefetch_to_l2(starts[which] + rows * token_bytes(which));
    }
  }

  /* Before the first step, once the previous kernel has ended. */
  DEVICE void start() {
    if (is_paged()) next = look_up(0);
  }

  /* `offset` is from the first stage. Past the last step it does nothing. */
  DEVICE void load_step(uint32_t offset) {
    if (key >= end) return;
    const PageSlot slot = next;
    if (is_paged()) {
      has_met_bad_page |= pages.is_bad(slot);
      next = look_up(1); /* After the copies, it would have to wait for them. */
    }
    if (__builtin_expect(way & UNALIGNED, false)) {
      load_unaligned(offset);
    } else if (is_paged()) {
      load_pages(own_place + offset, slot);
    } else {
      load_run(own_place + offset);
    }
    key += step_keys();
  }

private:
  enum { PAGED = 1, UNALIGNED = 2 };
  const Operands operands;
  const covey_attention_tile &tile;
  const PagedKeys pages;
  const Operand stage;
  int key;
  const int end;
  const uint32_t way;
  const uint64_t policy;
  const uint32_t own_place, own_swizzle;
  /* For K and V: the thread's next chunk, or with pages its line in the cache's first row; and its
   * row in the first turn, which is past all keys if its chunk is past the dim. */
  const char *starts[2];
  int tops[2];
  PageSlot next = {}; /* The key of own_turn, in the next step. */

  DEVICE bool is_paged() const { return way & PAGED; }
  DEVICE int step_keys() const { return TURNS * stage.rows_of_turn(); }
  static DEVICE int own_turn() { return static_cast<int>(threadIdx.x % TURNS); }
  DEVICE int64_t token_bytes(int which) const {
    return SIZE * operands.columns(which).heads.token_stride;
  }

  DEVICE PageSlot look_up(int steps_ahead) const {
    return pages.look_up(key + (steps_ahead * TURNS + own_turn()) * stage.rows_of_turn() +
                         stage.own_row());
  }

  /* The swizzle follows the row, to which a turn adds bits that own_row lacks. */
  DEVICE void copy(bool exists, uint32_t place, int turn, int which, const char *from) const {
    copy_async_with(policy, exists,
                    (place ^ own_swizzle ^ (turn * 16 * stage.rows_of_turn() & 0x70)) +
                        turn * Operand::TURN_BYTES + which * COVEY_DECODE_STEP_BYTES,
                    from);
  }

  DEVICE void load_run(uint32_t place) {
    const int64_t strides[] = {token_bytes(0) * stage.rows_of_turn(),
                               token_bytes(1) * stage.rows_of_turn()};
#pragma unroll
    for (int turn = 0, left = end - key; turn < TURNS; ++turn, left -= stage.rows_of_turn()) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        copy(tops[which] < left, place, turn, which, starts[which]);
        starts[which] = opaque(starts[which] + strides[which]);
      }
    }
  }

  DEVICE void load_pages(uint32_t place, PageSlot slot) const {
    const uint32_t existing = __ballot_sync(ALL_LANES, pages.has_row(slot)) >> (threadIdx.x & 24);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const uint32_t copied = tops[which] < COVEY_ALL_KEYS ? existing : 0;
      const uint64_t own =
          reinterpret_cast<uintptr_t>(starts[which]) + SIZE * pages.offset_of(slot, which);
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn)
        copy(copied & 1U << turn, place, turn, which,
             reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, own, turn, TURNS)) +
                 16 * own_turn());
    }
  }

  DEVICE void load_unaligned(uint32_t offset) const {
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const MemberInput from = operands.columns(which);
      const Operand to = {stage.address + offset + which * COVEY_DECODE_STEP_BYTES,
                          stage.pitch_shift};
      const Element *first = from.row_start<const Element>(0, tile.kv_head);
      to.load(step_keys(), which ? operands.record.v_dim : operands.record.dim,
              from.heads.dim_stride, [&](int row) -> const Element * {
                if (key + row >= end) return nullptr;
                /* NOLINTBEGIN(*NullPointerArithm): null only if rows are empty */
                if (!is_paged())
                  return first + (tile.sequence.first_key + key + row) * from.heads.token_stride;
                const PageSlot slot = pages.look_up(key + row);
                return pages.has_row(slot) ? first + pages.offset_of(slot, which) : nullptr;
                /* NOLINTEND(*NullPointerArithm) */
              });
    }
  }
};
