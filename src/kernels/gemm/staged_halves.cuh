/* The staged kernel's tiles of f16 and bf16: the generic kernel's loads, for a tile so large that
 * shifting misaligned lines into place costs little. */
#pragma once

#include "kernels/common/wgmma.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/panel.cuh"
#include "kernels/gemm/staged_steps.cuh"

struct StagedTeam {
  static constexpr bool IS_STRIDED = false;
  static constexpr int THREADS = COVEY_STAGED_THREADS, LINE_BYTES = 128;
};

/* Lines that start and end at multiples of 4 or 8 bytes are copied in such words, and need no
 * shift. */
template <class Element, int LENGTH>
struct WordLoader : PanelLoader<Element, LENGTH, StagedTeam> {
  using Base = PanelLoader<Element, LENGTH, StagedTeam>;
  int word_bytes; /* Or 0, which leaves the operand to Base. */

  DEVICE WordLoader(const covey_operand &operand, int valid_length, int k)
      : Base(thread_index(), with_unit_step(operand), 0, valid_length) {
    const uint32_t bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(operand.data)) |
                          2U * (this->pitch | (operand.k_major ? k : valid_length));
    word_bytes = bits % 16 == 0 || bits % 4 != 0 ? 0 : 8 - static_cast<int>(bits % 8);
    if (word_bytes == 0) return;
    const uint32_t byte = this->thread * word_bytes;
    this->misaligned = false;
    this->next = stepped(static_cast<const char *>(operand.data), this->pitch, 2 * (byte / 128)) +
                 byte % 128;
  }

  DEVICE void load(uint32_t panels, int left) {
    const int depth = min(left, Base::SIDE);
    if (word_bytes == 0) return Base::load(panels, depth, left < Base::SIDE + 8);
    word_bytes == 8 ? copy_words<8>(panels, depth) : copy_words<4>(panels, depth);
    this->next = stepped(this->next, this->k_major ? 1 : this->pitch, 128);
  }

private:
  template <int BYTES>
  DEVICE void copy_words(uint32_t panels, int depth) const {
    constexpr int PASS_LINES = StagedTeam::THREADS * BYTES / 128;
    const int line = static_cast<int>(this->thread * BYTES / 128),
              byte = this->thread * BYTES % 128;
    uint32_t to = panels + Base::Layout::offset(line, byte);
    const char *first = this->next;
#pragma unroll 1
    for (int side = this->length; side > 0; side -= Base::SIDE, to += Base::Layout::BYTES) {
      const bool is_in_line = byte < 2 * (this->k_major ? depth : side);
      const int lines = is_in_line ? (this->k_major ? side : depth) - line : 0;
      const char *from = first;
#pragma unroll
      for (int at = 0; at < Base::SIDE;
           at += PASS_LINES, from = stepped(from, this->pitch, 2 * PASS_LINES))
        copy_async_if<BYTES>(at < lines, to + at * 128, from);
      first = stepped(first, this->k_major ? this->pitch : 1, 128);
    }
  }
};

template <class Element, int COLS>
struct ShiftingLoop {
  using LoaderA = WordLoader<Element, STAGED_ROWS>;
  using LoaderB = WordLoader<Element, COLS>;
  static constexpr int DEPTH = LoaderA::SIDE, ACCUMS = COLS / 2, AHEAD = 2, STAGES = AHEAD + 2;
  static constexpr int B_AT = LoaderA::BYTES, STAGE_BYTES = B_AT + LoaderB::BYTES;
  static_assert(STAGES * STAGE_BYTES <= COVEY_STAGED_SHARED_BYTES);
  static_assert(B_AT % 1024 == 0 && STAGE_BYTES % 1024 == 0, "the swizzle's period");

  LoaderA a;
  LoaderB b;
  uint32_t shared;

  DEVICE explicit ShiftingLoop(const StagedTile &tile)
      : a(tile.input.a, tile.rows, static_cast<int>(tile.input.k)),
        b(tile.input.b, tile.cols, static_cast<int>(tile.input.k)), shared(tile.shared) {}

  DEVICE uint32_t stage_of(uint32_t step) const { return shared + step % STAGES * STAGE_BYTES; }

  /* It commits a group even if nothing is left, so that the wait counts back to the right one. */
  DEVICE void load(int step, int left) {
    if (left > 0) {
      a.load(stage_of(step), left);
      b.load(stage_of(step) + B_AT, left);
    }
    commit_copies();
  }

  DEVICE void stage(int step) const {
    wait_for_copies<AHEAD - 1>();
    a.settle(stage_of(step));
    b.settle(stage_of(step) + B_AT);
    publish_to_wgmma();
  }

  DEVICE void multiply(f32 *accum, int step, int group) const {
    const uint32_t own = stage_of(step) + group * LoaderA::Layout::BYTES;
    const auto by_majors = [&](auto a_k_major, auto b_k_major) {
      wgmma_panels<Element, COLS, a_k_major.value, b_k_major.value>(accum, own,
                                                                    stage_of(step) + B_AT, true);
      wgmma_wait<0>();
      pin_registers<ACCUMS>(accum);
    };
    const cuda::std::true_type yes;
    const cuda::std::false_type no;
    if (a.k_major) {
      b.k_major ? by_majors(yes, yes) : by_majors(yes, no);
    } else {
      b.k_major ? by_majors(no, yes) : by_majors(no, no);
    }
  }
};

template <class Element, int COLS, class Upper>
DEVICE void run_half_tile(const StagedTile &tile, const TileOutput &out, int span, char *shared,
                          Upper &upper) {
  f32 accum[COLS / 2];
  multiply_steps<ShiftingLoop<Element, COLS>>(tile, span, accum, upper);
  const int warp = warp_index();
  Epilogue<Element, COLS / 64, 64, false>::run(
      out, accum, {shared + warp * STAGING_BYTES<Element>, lane_index(), false}, warp * BLOCK_ROWS,
      0);
}
