// y = x W^T + b, with W kept in the checkpoint's own type, widened in registers and summed in float32.
//
// W is packed once into panels of two vectors of outputs, each panel one stream along the inputs. A tile
// of rows times a panel then lives in registers. Every output is summed in the same order whatever the
// number of rows, so a row's result does not depend on its batch.
#pragma once

#include "memory.h"

namespace INSTRUCTIONS {

enum class Format { bfloat16, float16, float32 };

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters * 3 / 8;  // two accumulators a row leave a quarter of the registers
constexpr int kRun = 16;                       // inputs of one row that stay adjacent in a packed tile
constexpr int kBlockBytes = 256 << 10;         // of the tiles that share a panel, and are to stay in L2
constexpr int kPrefetchBytes = 4096;

constexpr int element_bytes(Format format) { return format == Format::float32 ? 4 : 2; }

// Whether a product replaces its destination, is added to it, or goes there as silu(gate) * up.
enum class Into { replace, add, silu_and_mul };

// RMS normalisation of the input, applied while it is packed. No gain means none.
struct Norm {
  const float* gain = nullptr;
  float epsilon = 0;
};

class Linear {
 public:
  // A gated layer holds the gate's rows, then as many of the up projection's. A panel has a vector of each.
  Linear(const void* weight, Format format, int64_t weight_rows, int64_t inputs, const float* bias, bool gated,
         Arena& arena)
      : inputs(inputs),
        outputs(weight_rows),
        gated(gated),
        format_(format),
        depth_(ceil_div(inputs, kRun) * kRun),
        panels_(ceil_div(outputs, kPanel)),
        weights_(arena.take(panels_ * panel_bytes())),
        bias_(panels_ * 2) {
    if (format == Format::float32) pack(static_cast<const uint32_t*>(weight), bias);
    else pack(static_cast<const uint16_t*>(weight), bias);
  }

  void apply(const float* x, int64_t rows, Norm norm, float* y, Into into, Buffer& scratch) const {
    if (rows == 0) return;
    const int64_t height = ceil_div(rows, ceil_div(rows, kTileRows));  // 16 rows are 8 + 8, not 12 + 4
    const int64_t tiles = ceil_div(rows, height);
    const int64_t blocks = ceil_div(tiles, std::max<int64_t>(kBlockBytes / (height * depth_ * sizeof(float)), 8));
    float* packed = scratch.floats(rows * depth_);
    const auto rows_in = [&](int64_t tile) { return int(std::min(height, rows - tile * height)); };

#pragma omp parallel
    {
#pragma omp for schedule(static)
      for (int64_t tile = 0; tile < tiles; tile++)
        pack_tile(x + tile * height * inputs, rows_in(tile), norm, packed + tile * height * depth_);

#pragma omp for collapse(2) schedule(guided) nowait
      for (int64_t block = 0; block < blocks; block++)
        for (int64_t panel = 0; panel < panels_; panel++)
          for (int64_t tile = block * tiles / blocks; tile < (block + 1) * tiles / blocks; tile++)
            dispatch(rows_in(tile), packed + tile * height * depth_, panel, y + tile * height * width(into), into);
    }
  }

  const int64_t inputs, outputs;
  const bool gated;

 private:
  int64_t width(Into into) const { return into == Into::silu_and_mul ? outputs / 2 : outputs; }
  int64_t panel_bytes() const { return depth_ * kPanel * element_bytes(format_); }

  template <class Element>
  void pack(const Element* weight, const float* bias) {
#pragma omp parallel for schedule(static)
    for (int64_t panel = 0; panel < panels_; panel++) {
      char* to = weights_.get() + panel * panel_bytes();
      for (int column = 0; column < kPanel; column++) {
        const int half = column / kLanes, lane = column % kLanes;
        const int64_t output = gated ? panel * kLanes + lane : panel * kPanel + column;
        if (output >= (gated ? outputs / 2 : outputs)) continue;
        const int64_t row = gated ? half * outputs / 2 + output : output;
        // bfloat16 is the top half of a float32: interleaved, one load gives both vectors.
        const int place = format_ == Format::bfloat16 ? 2 * lane + half : column;
        for (int64_t k = 0; k < inputs; k++)
          std::memcpy(to + (k * kPanel + place) * sizeof(Element), weight + row * inputs + k, sizeof(Element));
        if (bias) bias_[2 * panel + half][lane] = bias[row];
      }
    }
  }

  // Interleaves the rows in runs, so that the product reads a tile as one stream.
  void pack_tile(const float* x, int rows, Norm norm, float* tile) const {
    for (int row = 0; row < rows; row++, x += inputs) {
      const float scale = norm.gain ? inverse_rms(x, inputs, norm.epsilon) : 1.f;
      for (int64_t k = 0; k < depth_; k += kRun) {
        float* __restrict to = tile + k * rows + row * kRun;
        const int count = std::min<int64_t>(kRun, inputs - k);
        if (norm.gain) for (int i = 0; i < count; i++) to[i] = x[k + i] * scale * norm.gain[k + i];
        else for (int i = 0; i < count; i++) to[i] = x[k + i];
        std::fill(to + count, to + kRun, 0.f);
      }
    }
  }

  // Turns the row count and the format into template arguments.
  template <int Rows = kTileRows>
  void dispatch(int rows, const float* tile, int64_t panel, float* y, Into into) const {
    if constexpr (Rows > 1)
      if (rows < Rows) return dispatch<Rows - 1>(rows, tile, panel, y, into);
    if (format_ == Format::bfloat16) multiply<Rows, Format::bfloat16>(tile, panel, y, into);
    else if (format_ == Format::float16) multiply<Rows, Format::float16>(tile, panel, y, into);
    else multiply<Rows, Format::float32>(tile, panel, y, into);
  }

  template <Format F>
  static ALWAYS_INLINE Vec widen(const char* w, int half) {
    if constexpr (F == Format::bfloat16) return (Vec)(half ? load<BitVec>(w) & 0xffff0000 : load<BitVec>(w) << 16);
    else if constexpr (F == Format::float16) return widen_float16(w + half * sizeof(HalfVec));
    else return load(w + half * sizeof(Vec));
  }

  template <int Rows, Format F>
  __attribute__((noinline)) void multiply(const float* tile, int64_t panel, float* y, Into into) const {
    const int64_t column = panel * (gated ? kLanes : kPanel), room = (gated ? outputs / 2 : outputs) - column;
    UNROLL for (int row = 0; row < Rows; row++) __builtin_prefetch(y + row * width(into) + column, 1);
    Vec left[Rows], right[Rows];
    UNROLL for (int row = 0; row < Rows; row++) left[row] = bias_[2 * panel], right[row] = bias_[2 * panel + 1];

    const char* w = weights_.get() + panel * panel_bytes();
    for (int64_t k = 0; k < depth_; k += kRun, tile += Rows * kRun) {
#pragma GCC unroll 2
      for (int i = 0; i < kRun; i++, w += kPanel * element_bytes(F)) {
        __builtin_prefetch(w + kPrefetchBytes);
        const Vec w_left = widen<F>(w, 0), w_right = widen<F>(w, 1);
        UNROLL for (int row = 0; row < Rows; row++) {
          left[row] += tile[row * kRun + i] * w_left;
          right[row] += tile[row * kRun + i] * w_right;
        }
      }
    }

    Vec sums[2 * Rows];
    UNROLL for (int row = 0; row < Rows; row++) sums[2 * row] = left[row], sums[2 * row + 1] = right[row];
    finish(sums, Rows, y + column, room, into);
  }

  // Not inlined, so that its constants take no registers from the product.
  __attribute__((noinline)) void finish(const Vec* sums, int rows, float* to, int64_t room, Into into) const {
    const auto put = [into](float* to, Vec v, int64_t room) {
      if (room >= kLanes) return store(to, into == Into::add ? load(to) + v : v);
      for (int lane = 0; lane < room; lane++) to[lane] = into == Into::add ? to[lane] + v[lane] : v[lane];
    };
    for (int row = 0; row < rows; row++, sums += 2, to += width(into)) {
      if (into == Into::silu_and_mul) put(to, sums[0] / (1.f + exp(-sums[0])) * sums[1], room);
      else if (gated) put(to, sums[0], room), put(to + outputs / 2, sums[1], room);
      else put(to, sums[0], room), put(to + kLanes, sums[1], room - kLanes);
    }
  }

  const Format format_;
  const int64_t depth_, panels_;  // inputs and outputs, rounded up to whole runs and panels
  const std::shared_ptr<char> weights_;
  std::vector<Vec> bias_;
};

}  // namespace INSTRUCTIONS
