// y = x W^T + b, by any of the products in products.h.
//
// W is packed once into panels of two vectors of outputs, each panel one stream along the inputs. A tile
// of rows times a panel then lives in registers. Every output is summed in the same order whatever the
// number of rows, so a row's result does not depend on its batch.
#pragma once

#include "amx.h"
#include "low_rank.h"
#include "products.h"
#include "quantise.h"
#include "rowwise.h"
#include "threads.h"

namespace INSTRUCTIONS {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters * 3 / 8;  // two accumulators a row leave a quarter of the registers
constexpr int kRunWords = 16;                  // of one row, that stay adjacent in a packed tile
constexpr int kBlockBytes = 256 << 10;         // of the tiles that share a panel, and are to stay in L2
constexpr int kPrefetchBytes = 4096;

// A gated layer holds the gate's rows, then as many of the up projection's. A panel has a vector of each.
class Linear {
 public:
  Linear(int64_t outputs, int64_t inputs, bool gated) : inputs(inputs), outputs(outputs), gated(gated) {}
  virtual ~Linear() = default;
  // All of `x` is read before anything is written.
  virtual void apply(const float* x, int64_t rows, Norm norm, Into into, Buffer& scratch, AdaptedRows* adapted = nullptr) const = 0;

  bool has_adapters() const { return !adapters_.empty(); }

  void attach(size_t adapter, const float* down, const float* up, int rank, Arena& arena) {
    std::vector<int64_t> in_column(ceil_div(outputs, kPanel) * kPanel, -1);
    for (int64_t output = 0; output < outputs; output++) in_column[column_of(output)] = output;
    adapters_.resize(std::max(adapters_.size(), adapter + 1));
    adapters_[adapter] = LowRank(down, up, rank, inputs, in_column, arena);
  }

  const int64_t inputs, outputs;
  const bool gated;

 protected:
  // Where an output lies among the panels' columns.
  int64_t column_of(int64_t output) const {
    const int64_t each = gated ? outputs / 2 : outputs, own = output % each;
    return gated ? own / kLanes * kPanel + output / each * kLanes + own % kLanes : output;
  }

  // Writes two vectors a row. Not inlined, so that its constants take no registers from the product.
  __attribute__((noinline)) void finish(Vec* sums, int rows, int64_t panel, const Update* updates, float* to, int64_t room,
                                        const Into& shared) const {
    const Into into = shared;  // or else each store would make the compiler read it again
    for (int row = 0; updates && row < rows; row++)
      if (const Update& own = updates[row]; own.adapter)
        for (int half = 0; half < 2; half++) sums[2 * row + half] += own.adapter->expand(2 * panel + half, own.low);
    into.activate(sums, 2 * rows);
    for (int64_t row = 0, width = into.width(outputs); row < rows; row++, sums += 2, to += width) {
      if (into.activation == Activation::silu_and_mul) into.put(to, silu(sums[0]) * sums[1], room);
      else if (gated) into.put(to, sums[0], room), into.put(to + outputs / 2, sums[1], room);
      else into.put(to, sums[0], room), into.put(to + kLanes, sums[1], room - kLanes);
    }
  }

  std::vector<LowRank> adapters_;
};

template <class Product>
class PackedLinear final : public Linear {
  using Weight = typename Product::Weight;
  using Input = typename Product::Input;
  static constexpr bool kIsQuantised = std::is_same_v<Product, Int8Product>;
  static constexpr bool kOnAmx = kHasAmx && !std::is_same_v<Input, float>;
  static constexpr int kWord = 4 / sizeof(Input), kRun = kRunWords * kWord;  // in inputs
  static constexpr int kWhole = kIsQuantised ? kRotated : kRun, kStepBytes = kPanel * kWord * sizeof(Weight);

 public:
  template <class Stored>
  PackedLinear(const Stored* weight, int64_t outputs, int64_t inputs, const float* bias, bool gated, Arena& arena)
      : Linear(outputs, inputs, gated),
        depth_(ceil_div(inputs, kWhole) * kWhole),
        panels_(ceil_div(outputs, kPanel)),
        memory_(arena.take(panels_ * kPanel * depth_ * sizeof(Weight))),
        weights_(reinterpret_cast<Weight*>(memory_.get())),
        bias_(panels_ * 2),
        scales_(kIsQuantised ? panels_ * 2 : 0) {
#pragma omp parallel
    {
      std::vector<float> floats(depth_);
#pragma omp for schedule(static)
      for (int64_t output = 0; output < outputs; output++) {
        const int64_t column = column_of(output);
        const Stored* const from = weight + output * inputs;
        if (bias) lane_of(bias_, column) = bias[output];
        if constexpr (kIsQuantised) {
          for (int64_t k = 0; k < depth_; k += kLanes) store(&floats[k], widen(from + k, inputs - k));
          lane_of(scales_, column) = quantise(floats.data(), depth_, [&](int64_t k, BitVec integers) {
            for (int lane = 0; lane < kLanes; lane++) weight_at(column, k + lane) = integers[lane] + Product::kOffset;
          }).scale;
        } else {
          for (int64_t k = 0; k < inputs; k++) weight_at(column, k) = load<Weight>(from + k);
        }
      }
    }
  }

  // What is left of a row of quantised weights: an embedding needs no copy of its own.
  void dequantise(int64_t output, float* to, Buffer& scratch) const {
    float* const row = scratch.floats(depth_);
    const int64_t column = column_of(output);
    const float scale = scales_[column / kLanes][column % kLanes];
    for (int64_t k = 0; k < depth_; k++) row[k] = (weight_at(column, k) - Product::kOffset) * scale;
    rotate(row, depth_);
    std::copy_n(row, inputs, to);
  }

  void apply(const float* x, int64_t rows, Norm norm, Into into, Buffer& scratch, AdaptedRows* adapted) const override {
    if (rows == 0) return;
    if (adapted && !adapted->turn_to(adapters_)) adapted = nullptr;
    const int64_t level = ceil_div(rows, ceil_div(rows, kTileRows));  // 16 rows are 8 + 8, not 12 + 4
    const int64_t height = kOnAmx ? 2 * kAmxRows : level;
    const int64_t tiles = ceil_div(rows, height), width = into.width(outputs);
    const int64_t blocks = ceil_div(tiles, std::max<int64_t>(kBlockBytes / (height * depth_ * sizeof(Input)), 8));
    const auto rows_in = [&](int64_t tile) { return int(std::min(height, rows - tile * height)); };

    const int64_t own_floats = omp_get_max_threads() * depth_;
    const int64_t overhang = kAmxRows * kRunWords;  // AMX loads 16 rows even where a tile has fewer
    const int64_t normed_floats = adapted && norm.gain ? rows * depth_ : 0;  // adapters take their input in float32
    float* const floats =
        scratch.floats(own_floats + normed_floats + rows * (depth_ / kWord + sizeof(Quantised) / sizeof(float)) + overhang);
    float* const normed = floats + own_floats;
    Input* const packed = reinterpret_cast<Input*>(normed + normed_floats);
    Quantised* const quantised = reinterpret_cast<Quantised*>(packed + rows * depth_);
    const auto pack = [&](int64_t row) {
      if (normed_floats) normalise(x + row * inputs, inputs, norm, normed + row * inputs);
      Input* const to = packed + row / height * height * depth_ + row % height * kRun;
      quantised[row] = pack_row(x + row * inputs, norm, to, rows_in(row / height), floats + omp_get_thread_num() * depth_);
    };

    if (rows == 1) pack(0);  // which saves one stream a barrier
#pragma omp parallel
    {
      if constexpr (kOnAmx) configure_amx();
      if (rows > 1) {
#pragma omp for schedule(static)
        for (int64_t row = 0; row < rows; row++) pack(row);
      }
      if (adapted) adapted->project(normed_floats ? normed : x, inputs);
#pragma omp for collapse(2) schedule(guided) nowait
      for (int64_t block = 0; block < blocks; block++)
        for (int64_t panel = 0; panel < panels_; panel++)
          for (int64_t first = block * tiles / blocks, stop = (block + 1) * tiles / blocks, tile = first; tile < stop; tile++) {
            const int64_t top = tile * height;
            const Ahead ahead = ahead_of(panel, tile - first, stop - first);
            const Update* const updates = adapted ? &adapted->updates[top] : nullptr;
            if (adapted && tile == first)
              for (const LowRank* adapter : adapted->active) adapter->prefetch(panel);
            dispatch(rows_in(tile), packed + top * depth_, quantised + top, updates, panel, ahead, into.y + top * width, into);
          }
    }
  }

 private:
  static float& lane_of(std::vector<Vec>& vectors, int64_t index) { return reinterpret_cast<float*>(vectors.data())[index]; }

  Weight& weight_at(int64_t column, int64_t k) const {
    const int half = column % kPanel / kLanes, within = column % kLanes * kWord + k % kWord;
    Weight* const step = weights_ + (column / kPanel * depth_ + k / kWord * kWord) * kPanel;
    return step[Product::kInterleaved ? 2 * within + half : half * kLanes * kWord + within];
  }

  // Which weights a tile fetches while it computes, and how many bytes of them a step.
  struct Ahead {
    const char* at;
    int64_t stride;
  };

  // Several tiles each fetch a share of the next panel: otherwise memory would work only during the first.
  Ahead ahead_of(int64_t panel, int64_t tile, int64_t tiles) const {
    const int64_t bytes = depth_ * kPanel * sizeof(Weight);
    const char* const own = memory_.get() + panel * bytes;
    return {own + (tiles == 1 ? kPrefetchBytes : bytes + bytes * tile / tiles), ceil_div(kStepBytes, tiles)};
  }

  // The rows of a tile take turns, a run each, so that the product reads the tile as one stream.
  Quantised pack_row(const float* x, Norm norm, Input* to, int tile_rows, float* floats) const {
    if (norm.centres) subtract_mean(x, inputs, floats), x = floats;
    const float scale = norm.gain ? inverse_rms(x, inputs, norm.epsilon) : 1.f;
    const auto put = [=](uint64_t k, auto v) { store(to + k / kRun * kRun * tile_rows + k % kRun, v); };
    for (int64_t k = 0, size = inputs, depth = depth_; k < depth; k += kLanes) {
      Vec v = widen(x + k, size - k);
      if (norm.gain) v = v * scale * widen(norm.gain + k, size - k);
      if (norm.bias) v += widen(norm.bias + k, size - k);
      if constexpr (kIsQuantised) store(floats + k, v);
      else put(k, v);
    }
    if constexpr (kIsQuantised) return quantise(floats, depth_, put);
    return {};
  }

  // Vector registers need the row count as a template argument.
  template <int Rows = kTileRows>
  void dispatch(int rows, const Input* tile, const Quantised* quantised, const Update* updates, int64_t panel, Ahead ahead,
                float* y, const Into& into) const {
    if constexpr (kOnAmx) return on_amx(rows, tile, quantised, updates, panel, ahead, y, into);
    else {
      if constexpr (Rows > 1)
        if (rows < Rows) return dispatch<Rows - 1>(rows, tile, quantised, updates, panel, ahead, y, into);
      multiply<Rows>(tile, quantised, updates, panel, ahead, y, into);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void multiply(const Input* tile, const Quantised* quantised, const Update* updates, int64_t panel,
                                          Ahead ahead, float* y, const Into& into) const {
    const int64_t column = panel * (gated ? kLanes : kPanel), room = (gated ? outputs / 2 : outputs) - column;
    UNROLL for (int row = 0; row < Rows; row++) __builtin_prefetch(y + row * into.width(outputs) + column, 1);
    typename Product::Sums left[Rows], right[Rows];
    UNROLL for (int row = 0; row < Rows; row++) {
      if constexpr (kIsQuantised) left[row] = right[row] = IntVec{} - Product::kOffset * quantised[row].sum;
      else left[row] = bias_[2 * panel], right[row] = bias_[2 * panel + 1];
    }

    const Weight* w = weights_ + panel * depth_ * kPanel;
    for (int64_t k = 0; k < depth_; k += kRun, tile += Rows * kRun) {
#pragma GCC unroll 2
      for (int i = 0; i < kRun; i += kWord, w += kPanel * kWord) {
        for (int line = 0; line < kStepBytes; line += 64) __builtin_prefetch(ahead.at + line, 0, 2);
        ahead.at += ahead.stride;
        const auto w_left = Product::weights(w, 0), w_right = Product::weights(w, 1);
        UNROLL for (int row = 0; row < Rows; row++) {
          left[row] = Product::add(left[row], w_left, tile + row * kRun + i);
          right[row] = Product::add(right[row], w_right, tile + row * kRun + i);
        }
      }
    }

    const auto result = [&](auto sums, int row, int64_t at) {
      if constexpr (kIsQuantised) return __builtin_convertvector(sums, Vec) * quantised[row].scale * scales_[at] + bias_[at];
      else return sums;
    };
    Vec sums[2 * Rows];
    UNROLL for (int row = 0; row < Rows; row++)
      sums[2 * row] = result(left[row], row, 2 * panel), sums[2 * row + 1] = result(right[row], row, 2 * panel + 1);
    finish(sums, Rows, panel, updates, y + column, room, into);
  }

  // The same layouts serve AMX: a run of 16 rows is one register, and so is a run of a panel's half.
  void on_amx(int rows, const Input* tile, const Quantised* quantised, const Update* updates, int64_t panel, Ahead ahead,
              float* y, const Into& into) const {
    const int64_t column = panel * (gated ? kLanes : kPanel), room = (gated ? outputs / 2 : outputs) - column;
    constexpr int64_t kLine = sizeof(Vec);
    const AmxOperand a{tile, kLine, kAmxRows * kLine, rows * kLine};
    const AmxOperand b{weights_ + panel * depth_ * kPanel, kStepBytes, kLine, kRunWords * kStepBytes};
    const int64_t steps = depth_ / kRun;
    const int each = ceil_div(rows, steps);  // rows of `y` to fetch in a step
    const auto fetch = [&](int64_t step) __attribute__((always_inline)) {
      for (int64_t at = 0; at < kRunWords * ahead.stride; at += 64) __builtin_prefetch(ahead.at + at, 0, 2);
      ahead.at += kRunWords * ahead.stride;
      for (int row = step * each; row < std::min<int>(rows, (step + 1) * each); row++) {
        __builtin_prefetch(y + row * into.width(outputs) + column, 1);
        if (!gated) __builtin_prefetch(y + row * into.width(outputs) + column + kLanes, 1);
      }
    };
    Vec sums[4 * kAmxRows];
    if (rows > kAmxRows) multiply_on_amx<2, 2, kIsQuantised>(a, b, steps, sums, 2, fetch);
    else multiply_on_amx<1, 2, kIsQuantised>(a, b, steps, sums, 2, fetch);
    for (int half = 0; half < 2; half++) {
      const Vec bias = bias_[2 * panel + half], scale = kIsQuantised ? scales_[2 * panel + half] : Vec{};
      for (int row = 0; row < rows; row++) {
        Vec& sum = sums[2 * row + half];
        if constexpr (kIsQuantised)
          sum = __builtin_convertvector((IntVec)sum - Product::kOffset * quantised[row].sum, Vec) * quantised[row].scale * scale + bias;
        else sum += bias;
      }
    }
    finish(sums, rows, panel, updates, y + column, room, into);
  }

  const int64_t depth_, panels_;  // inputs and outputs, rounded up to whole runs and panels
  const std::shared_ptr<char> memory_;
  Weight* const weights_;
  std::vector<Vec> bias_, scales_;
};

}  // namespace INSTRUCTIONS
