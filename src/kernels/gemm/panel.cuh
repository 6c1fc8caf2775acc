/* How the generic kernel keeps an operand in shared memory.
 *
 * One step's part of an operand is a row of square panels. A panel keeps the operand's major: its
 * lines are pieces of the operand's lines. Being square, it looks the same in both majors. Lines
 * are not padded, which would halve cp.async's speed; instead their 16-byte chunks swap places. */
#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/gemm/tile.cuh"

template <class Element, int BYTES_OF_LINE>
struct Panel {
  static constexpr int LINE_BYTES = BYTES_OF_LINE;
  static constexpr int SIZE = sizeof(Element);
  static constexpr int SIDE = LINE_BYTES / SIZE;
  static constexpr int BYTES = SIDE * LINE_BYTES;
  static constexpr int CHUNKS = LINE_BYTES / 16;

  /* Eight lines spread a chunk over all banks. For 16-bit elements this is wgmma's swizzle. Wider
   * ones are also read as two chunks of four lines, so their lines move chunks by two first. */
  static DEVICE constexpr uint32_t swizzle(uint32_t line) {
    if (CHUNKS == 4) return line / 2 % 4;
    return SIZE == 2 ? line % 8 : line % 4 * 2 + line / 4 % 2;
  }

  static DEVICE constexpr uint32_t offset(uint32_t line, uint32_t byte) {
    return line * LINE_BYTES + (byte ^ (16 * swizzle(line)));
  }

  /* Of the element at `side` along M or N and at `k`, from the operand's first panel. */
  static DEVICE constexpr uint32_t offset(bool k_major, uint32_t side, uint32_t k) {
    return side / SIDE * BYTES +
           offset(k_major ? side % SIDE : k, SIZE * (k_major ? k : side % SIDE));
  }

  /* Moves an element's address on by constants that share no bit with its own side and k. The
   * layout is linear in those bits, so this takes one XOR, and the rest fits the instruction. */
  template <bool K_MAJOR>
  static DEVICE uint32_t moved(uint32_t address, int side, int k) {
    const uint32_t by = offset(K_MAJOR, side, k);
    return (address ^ (by % LINE_BYTES)) + by / LINE_BYTES * LINE_BYTES;
  }
};

/* ---- Loading ---- */

/* Brings an operand of any layout into panels. A thread owns the same chunk of every few lines, and
 * a line's chunks all belong to one warp.
 *
 * cp.async moves 4, 8 or 16 aligned bytes. So a misaligned line of 16-bit elements is copied from
 * the 16-byte boundary before its start, spills into a spare chunk, and is shifted into place once
 * it has landed. The bytes before its start are dropped, and lie in the same page.
 *
 * cp.async fetches a whole chunk even when told to keep only its start. So a partial chunk that may
 * pass the end of the matrix is read element by element instead. */

/* LENGTH is the tile's side along this operand. */
template <class Element, int LENGTH, class Threads>
struct PanelLoader {
  using Layout = Panel<Element, Threads::LINE_BYTES>;
  using Stride = cuda::std::conditional_t<Threads::IS_STRIDED, int64_t, int32_t>;
  static constexpr int SIZE = Layout::SIZE, SIDE = Layout::SIDE, CHUNKS = Layout::CHUNKS;
  static constexpr int PANELS = LENGTH / SIDE;
  static constexpr bool SHIFTS = SIZE == 2;
  static constexpr int SPARES_AT = PANELS * Layout::BYTES;
  static constexpr int BYTES = SPARES_AT + (SHIFTS ? LENGTH * 16 : 0);
  static constexpr int PASS_LINES = Threads::THREADS / CHUNKS, PASSES = SIDE / PASS_LINES;
  static constexpr int PASS_BYTES = PASS_LINES * Layout::LINE_BYTES;
  static_assert(PASS_LINES % 8 == 0, "a thread's lines must be swizzled and misaligned alike");
  static_assert(PASSES <= CHUNKS, "a line's threads also fetch one spare chunk for each pass");

  uint32_t thread;
  const char *next;   /* This thread's first chunk of the next step. */
  Stride pitch, step; /* In elements. */
  int length;         /* Of the tile's valid part. */
  int shift;          /* Bytes from a copied chunk's start to its first wanted element. */
  bool k_major, misaligned;

  DEVICE PanelLoader(uint32_t team_thread, const covey_operand &operand, int64_t first,
                     int valid_length)
      : thread(team_thread), pitch(static_cast<Stride>(operand.pitch)),
        step(static_cast<Stride>(operand.step)), length(valid_length), k_major(operand.k_major) {
    const char *origin = static_cast<const char *>(operand.data) + first * SIZE * side_stride();
    next = stepped(stepped(origin, pitch, SIZE * line()), step, SIZE * first_element());
    misaligned =
        step == 1 &&
        (reinterpret_cast<uintptr_t>(origin) | static_cast<uint32_t>(pitch) * SIZE) % 16 != 0;
    shift = SHIFTS && misaligned ? static_cast<int>(reinterpret_cast<uintptr_t>(next) % 16) : 0;
    next -= shift;
  }

  /* Starts loading the next `depth` of K. Zeros fill the rest of the panels. `near_end` says that
   * under 8 of K come after this step. */
  DEVICE void load(uint32_t panels, int depth, bool near_end) {
    const bool partial = misaligned || (k_major ? depth : length) % (16 / SIZE) != 0;
    if (step != 1 || (!SHIFTS && partial)) {
      each_panel(panels, depth, [&](auto... where) { copy_elements(where...); });
    } else if (partial && (near_end || pitch <= 0)) {
      each_panel(panels, depth, [&](auto... where) { copy_last_bytes(where...); });
    } else if (partial) {
      each_panel(panels, depth, [&](auto... where) { copy_bytes(where...); });
    } else {
      each_panel(panels, depth, [&](auto... where) { copy_chunks(where...); });
    }
    next = stepped(next, k_major ? step : pitch, SIZE * SIDE);
  }

  /* Once this thread's copies have landed, and before the team's barrier. */
  DEVICE void settle(uint32_t panels) const {
    if (!SHIFTS || !misaligned) return;
    constexpr int AT_ONCE = 2; /* More would hide more latency, and spill registers. */
    const bool is_last = chunk() == CHUNKS - 1;
    uint32_t own = panels + Layout::offset(line(), 16 * chunk());
    uint32_t neighbour =
        panels + (is_last ? SPARES_AT + 16 * line() : Layout::offset(line(), 16 * chunk() + 16));
    __syncwarp(); /* Each chunk needs its neighbour, which another lane copied. */
#pragma unroll 1
    for (int done = 0; done < PANELS * PASSES; done += AT_ONCE, own += AT_ONCE * PASS_BYTES) {
      uint4 shifted[AT_ONCE];
#pragma unroll
      for (int pass = 0; pass < AT_ONCE;
           ++pass, neighbour += is_last ? 16 * PASS_LINES : PASS_BYTES) {
        shifted[pass] =
            shift_down(load_shared<uint4>(own + pass * PASS_BYTES), load_shared<uint4>(neighbour));
      }
      __syncwarp(); /* The neighbour has read what is now overwritten. */
#pragma unroll
      for (int pass = 0; pass < AT_ONCE; ++pass)
        store_shared(own + pass * PASS_BYTES, shifted[pass]);
    }
  }

private:
  /* One panel's share of a thread. `lines` counts the valid lines from this thread's first on. */
  struct Share {
    uint32_t to, spares;
    const char *from;
    int lines, line_length;
  };

  DEVICE Stride side_stride() const { return k_major ? pitch : step; }
  DEVICE int chunk() const { return static_cast<int>(thread % CHUNKS); }
  DEVICE int line() const { return static_cast<int>(thread / CHUNKS); }
  DEVICE int first_element() const { return 16 / SIZE * chunk(); }

  DEVICE bool has_spare() const { return misaligned && chunk() < PASSES; }

  template <class Copy>
  DEVICE void each_panel(uint32_t panels, int depth, Copy copy) const {
    const char *from = next;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel, from = stepped(from, side_stride(), SIZE * SIDE)) {
      const int side = length - panel * SIDE;
      copy(Share{panels + panel * Layout::BYTES + Layout::offset(line(), 16 * chunk()),
                 panels + SPARES_AT + 16 * (panel * SIDE + line()), from,
                 (k_major ? side : depth) - line(), k_major ? depth : min(side, SIDE)});
    }
  }

  DEVICE void copy_chunks(Share share) const {
    if (first_element() >= share.line_length) share.lines = 0;
#pragma unroll
    for (int pass = 0; pass < PASSES;
         ++pass, share.from = stepped(share.from, pitch, SIZE * PASS_LINES)) {
      copy_async_if<16>(pass * PASS_LINES < share.lines, share.to + pass * PASS_BYTES, share.from);
    }
  }

  DEVICE void copy_bytes(Share share) const {
    const int wanted = shift + SIZE * share.line_length;
    if (has_spare()) {
      const int down = chunk() * PASS_LINES, across = 16 * (CHUNKS - chunk());
      copy_async(share.spares + 16 * down, stepped(share.from, pitch, SIZE * down) + across,
                 down < share.lines ? max(wanted - 16 * CHUNKS, 0) : 0);
    }
    const int valid = max(min(wanted - 16 * chunk(), 16), 0);
#pragma unroll
    for (int pass = 0; pass < PASSES;
         ++pass, share.from = stepped(share.from, pitch, SIZE * PASS_LINES)) {
      copy_async(share.to + pass * PASS_BYTES, share.from,
                 pass * PASS_LINES < share.lines ? valid : 0);
    }
  }

  /* As copy_bytes, where a line may have no later one to cover the rest of its last chunk. */
  DEVICE void copy_last_bytes(const Share &share) const {
#pragma unroll 1
    for (int pass = 0; pass < PASSES + has_spare(); ++pass) {
      const bool spare = pass == PASSES;
      const int down = (spare ? chunk() : pass) * PASS_LINES, at = spare ? CHUNKS : chunk();
      const uint32_t to = spare ? share.spares + 16 * down : share.to + pass * PASS_BYTES;
      const char *from = stepped(share.from, pitch, SIZE * down) + 16 * (at - chunk());
      const int later_lines = share.lines - 1 - down;
      const int valid =
          later_lines < 0 ? 0 : max(min(shift + SIZE * share.line_length - 16 * at, 16), 0);
      if (valid % 16 != 0 && int64_t{later_lines} * pitch < 8) {
        store_shared(to, gather(from, valid / 2));
      } else {
        copy_async(to, from, valid);
      }
    }
  }

  DEVICE void copy_elements(Share share) const {
    constexpr int UNROLLED = SIZE == 2 ? 1 : PASSES;
#pragma unroll UNROLLED
    for (int pass = 0; pass < PASSES;
         ++pass, share.from = stepped(share.from, pitch, SIZE * PASS_LINES)) {
      const int valid = pass * PASS_LINES < share.lines ? share.line_length - first_element() : 0;
      const uint32_t to = share.to + pass * PASS_BYTES;
      if constexpr (SIZE == 2) {
        store_shared(to, gather(share.from, valid));
      } else {
#pragma unroll
        for (int at = 0; at < 16 / SIZE; ++at)
          copy_async_if<SIZE>(at < valid, to + at * SIZE, share.from + step * SIZE * at);
      }
    }
  }

  DEVICE uint4 gather(const char *from, int valid) const {
    uint32_t words[4] = {};
#pragma unroll
    for (int at = 0; at < 8; ++at, from += step * SIZE) {
      const auto *element = in_global_memory(reinterpret_cast<const uint16_t *>(from));
      if (at < valid) words[at / 2] |= static_cast<uint32_t>(*element) << (at % 2 * 16);
    }
    return {words[0], words[1], words[2], words[3]};
  }

  /* The 16 bytes that start `shift` bytes into `low`. */
  DEVICE uint4 shift_down(uint4 low, uint4 high) const {
    uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int at = 0; at < 6; ++at) words[at] = shift & 8 ? words[at + 2] : words[at];
#pragma unroll
    for (int at = 0; at < 5; ++at) words[at] = shift & 4 ? words[at + 1] : words[at];
#pragma unroll
    for (int at = 0; at < 4; ++at) words[at] = __funnelshift_r(words[at], words[at + 1], 8 * shift);
    return {words[0], words[1], words[2], words[3]};
  }
};
