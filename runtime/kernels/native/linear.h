// y = x W^T + b, by any of the products in products.h and integer_products.h.
//
// W is packed once into panels of two vectors of outputs, each panel one stream along the inputs. A tile
// of rows times a panel then lives in registers. Every output is summed in the same order whatever the
// number of rows, so a row's result does not depend on its batch.
#pragma once

#include "broad_tile.h"
#include "low_rank.h"
#include "rowwise.h"
#include "threads.h"

namespace INSTRUCTIONS {

constexpr int kBlockBytes = 256 << 10;  // of the tiles that share a panel, and are to stay in L2
constexpr int kPrefetchBytes = kIsOlderZen ? 1536 : 4096;

// A gated layer holds the gate's rows, then as many of the up projection's. A panel has a vector of each.
class Linear {
 public:
  Linear(int64_t outputs, int64_t inputs, bool gated) : inputs(inputs), outputs(outputs), gated(gated) {}
  virtual ~Linear() = default;
  // All of `x` is read before anything is written. `next` is the layer whose weights to fetch at the end.
  virtual void apply(const float* x, int64_t rows, Norm norm, Into into, Buffer& scratch, AdaptedRows* adapted = nullptr,
                     const Linear* next = nullptr) const = 0;
  virtual const void* first_panel() const = 0;  // of the calling thread's stretch, if the rows are one block

  bool has_adapters() const { return !adapters_.empty(); }

  void attach(size_t adapter, const float* down, const float* up, int rank, Arena& arena) {
    adapters_.resize(std::max(adapters_.size(), adapter + 1));
    adapters_[adapter] = LowRank(down, up, rank, inputs, outputs_by_column(), arena);
  }

  const int64_t inputs, outputs;
  const bool gated;

 protected:
  // Where an output lies among the panels' columns.
  int64_t column_of(int64_t output) const {
    const int64_t each = gated ? outputs / 2 : outputs, own = output % each;
    return gated ? own / kLanes * kPanel + output / each * kLanes + own % kLanes : output;
  }

  // -1 where a column only fills up its panel.
  std::vector<int64_t> outputs_by_column() const {
    std::vector<int64_t> in_column(ceil_div(outputs, kPanel) * kPanel, -1);
    for (int64_t output = 0; output < outputs; output++) in_column[column_of(output)] = output;
    return in_column;
  }

  std::vector<LowRank> adapters_;
};

template <class Product>
class PackedLinear final : public Linear {
  using Run = typename Product::Run;
  using Input = typename Product::Input;
  static constexpr bool kIsQuantised = std::is_base_of_v<IntegerProduct, Product>, kIsInt4 = std::is_same_v<Product, Int4Product>;
  static constexpr bool kOnAmx = kHasAmx && !std::is_same_v<Input, float>;
  static constexpr bool kMayUnpack = kIsInt4 && kHasByteDot, kIsCoded = kIsInt4 && !kHasByteDot;
  static constexpr bool kSetsAside = std::is_same_v<Product, Int8Product> && !kHasByteDot;
  static constexpr int kRun = Product::kRun, kVecs = kRun / kLanes;
  // Of a tile. Without an instruction of its own, `dot_bytes` takes the registers of a row.
  static constexpr int kRows = kIsCoded ? kCodedTileRows : kTileRows - kSetsAside;
  static constexpr int kUnpackedFrom = kOnAmx ? kTileRows / 2 : kTileRows * 3 / 2;  // rows
  static constexpr bool kMayBeBroad = kIsOlderXeon && (kHasByteDot || !kIsQuantised);
  using Unpacked = std::conditional_t<kIsQuantised, Int8Product, FloatProduct<float>>;

 public:
  template <class Stored>
  PackedLinear(const Stored* weight, int64_t outputs, int64_t inputs, const float* bias, bool gated, Arena& arena)
      : Linear(outputs, inputs, gated),
        runs_(ceil_div(inputs, kRun)),
        depth_(runs_ * kRun),
        panels_(ceil_div(outputs, kPanel)),
        memory_(arena.take(panels_ * runs_ * sizeof(Run))),
        weights_(reinterpret_cast<Run*>(memory_.get())),
        affine_(panels_) {
    if constexpr (kIsInt4) boosts_ = boosts_of(weight, outputs, inputs, depth_);
    const std::vector<int64_t> in_column = outputs_by_column();
#pragma omp parallel
    {
      Buffer buffer;
      const int64_t stride = depth_ + kLanes;  // or rows a power of two apart would push each other out of the cache
      float* const rows = buffer.floats(kLanes * stride);
#pragma omp for schedule(static)
      for (int64_t panel = 0; panel < panels_; panel++)
        for (int half = 0; half < 2; half++) {
          for (int lane = 0; lane < kLanes; lane++) {
            const int64_t output = in_column[panel * kPanel + half * kLanes + lane];
            affine_[panel].scale[half][lane] = read_weights(weight + std::max<int64_t>(output, 0) * inputs, output < 0 ? 0 : inputs, rows + lane * stride);
            if (bias && output >= 0) affine_[panel].bias[half][lane] = bias[output];
          }
          for (int64_t run = 0; run < runs_; run++) {
            BitVec by_input[kRun];
            for (int k = 0; k < kRun; k += kLanes) {
              Vec square[kLanes];
              UNROLL for (int lane = 0; lane < kLanes; lane++) square[lane] = load(rows + lane * stride + run * kRun + k);
              transpose(square);
              UNROLL for (int i = 0; i < kLanes; i++) by_input[k + i] = (BitVec)square[i];
            }
            Product::pack(by_input, half, weights_[panel * runs_ + run]);
          }
        }
    }
  }

  // What is left of a row of int8 weights: an embedding needs no copy of its own.
  void dequantise(int64_t output, float* to, Buffer& scratch) const {
    float* const row = scratch.floats(depth_);
    const int64_t column = column_of(output), half = column / kLanes % 2, lane = column % kLanes;
    const Run* const panel = weights_ + column / kPanel * runs_;
    const float scale = affine_[column / kPanel].scale[half][lane];
    for (int64_t run = 0; run < runs_; run++)
      UNROLL for (int k = 0; k < kRun; k++) row[run * kRun + k] = Product::weight(panel[run], k, half, lane) * scale;
    for (int64_t k = 0; k < depth_; k += kRotated) rotate(reinterpret_cast<Vec*>(row + k));
    std::copy_n(row, inputs, to);
  }

  const void* first_panel() const override { return weights_ + panels_ * omp_get_thread_num() / omp_get_max_threads() * runs_; }

  void apply(const float* x, int64_t rows, Norm norm, Into into, Buffer& scratch, AdaptedRows* adapted, const Linear* next) const override {
    if (rows == 0) return;
    if (adapted && !adapted->turn_to(adapters_)) adapted = nullptr;
    // Broad tiles make fewer items of work, and each thread needs several, so that all end together.
    const int64_t pairs = ceil_div(panels_, 2), broad_blocks = ceil_div(rows, kBroadTiles * kBroadRows);
    const bool is_broad = kMayBeBroad && rows >= kBroadFrom && broad_blocks * pairs >= 4 * omp_get_max_threads();
    const int64_t level = ceil_div(rows, ceil_div(rows, is_broad ? kBroadRows : kRows));  // 16 rows are 8 + 8, not a full tile and a few
    const int64_t height = kOnAmx ? 2 * kAmxRows : level, tiles = ceil_div(rows, height);
    const int64_t blocks = is_broad ? broad_blocks : ceil_div(tiles, std::max<int64_t>(kBlockBytes / (height * depth_ * sizeof(Input)), 8));
    const auto rows_in = [&](int64_t tile) { return int(std::min(height, rows - tile * height)); };

    // A thread's own room holds a row of floats, and later unpacked weights.
    const bool unpacks = kMayUnpack && rows >= kUnpackedFrom;
    const int64_t own_bytes = is_broad ? 2 * kSliceBytes + kBroadTiles * sizeof(BroadSums) : unpacks ? depth_ * kPanel : 0;
    const int64_t own_floats = std::max<int64_t>(depth_, own_bytes / sizeof(float)), all_own = omp_get_max_threads() * own_floats;
    const int64_t overhang = kAmxRows * kCacheLine;  // AMX loads 16 rows even where a tile has fewer
    const int64_t normed_floats = adapted && norm.gain ? rows * depth_ : 0;  // adapters take their input in float32
    const int64_t row_bytes = depth_ * sizeof(Input) + sizeof(Quantised) + aside_room() * sizeof(SetAside);
    float* const floats = scratch.floats(all_own + normed_floats + (rows * row_bytes + overhang) / sizeof(float));
    float* const normed = floats + all_own;
    Input* const packed = reinterpret_cast<Input*>(normed + normed_floats);
    Quantised* const quantised = reinterpret_cast<Quantised*>(packed + rows * depth_);
    SetAside* const aside = reinterpret_cast<SetAside*>(quantised + rows);
    const auto pack = [&](int64_t row, float* own) {
      if (normed_floats) normalise(x + row * inputs, inputs, norm, normed + row * inputs);
      Input* const to = packed + row / height * height * depth_ + row % height * kRun;
      quantised[row] = pack_row(x + row * inputs, norm, to, rows_in(row / height), own);
      if constexpr (kSetsAside) SetAside::take(to, runs_, rows_in(row / height) * kRun, aside + row * aside_room());
    };
    const auto tile_at = [&](int64_t at) {
      const int64_t top = at * height;
      return Tile{packed + top * depth_, quantised + top, aside + top * aside_room(), adapted ? &adapted->updates[top] : nullptr, top, rows_in(at)};
    };

    const int64_t span = 1 + is_broad, each_block = is_broad ? pairs : panels_;  // an item is a block of tiles times `span` panels
    Stretches work{blocks * each_block};
    if (rows == 1) pack(0, floats);  // which saves one stream a barrier
#pragma omp parallel
    {
      float* const own = floats + omp_get_thread_num() * own_floats;
      if constexpr (kOnAmx) configure_amx();
      if (rows > 1) {
#pragma omp for schedule(static)
        for (int64_t row = 0; row < rows; row++) pack(row, own);
      }
      if (adapted) adapted->project(normed_floats ? normed : x, inputs);
      work.share([&](int64_t item, bool is_last) {
        const int64_t block = item / each_block, panel = item % each_block * span;
        const int64_t first = block * tiles / blocks, stop = (block + 1) * tiles / blocks;
        const Run* const weights = weights_ + panel * runs_;
        const void* const following = !is_last ? weights_ + (item + 1) % each_block * span * runs_ : next ? next->first_panel() : weights;
        if constexpr (kMayBeBroad)
          if (is_broad) return multiply_broadly(tile_at, first, stop, panel, following, own, into);
        for (int half = 0; half < 2; half++) __builtin_prefetch(affine_[panel].bias + half), __builtin_prefetch(affine_[panel].scale + half);
        if constexpr (kMayUnpack)
          if (unpacks) unpack<Product>(weights, runs_, reinterpret_cast<BitVec*>(own));
        if (adapted)
          for (const LowRank* adapter : adapted->active) adapter->prefetch(panel);
        for (int64_t at = first; at < stop; at++) {
          const Tile tile = tile_at(at);
          const Ahead ahead = ahead_of(weights, following, at - first, stop - first, unpacks);
          if (!unpacks) multiply<Product>(tile, weights, panel, ahead, into);
          else if constexpr (kMayUnpack) multiply<Int8Product>(tile, reinterpret_cast<Int8Product::Run*>(own), panel, ahead, into);
        }
      });
    }
  }

 private:
  struct Affine {
    Vec scale[2], bias[2];
  };

  struct Tile {
    const Input* x;
    const Quantised* quantised;
    const SetAside* aside;
    const Update* updates;
    int64_t top;
    int rows;
  };

  int64_t panel_width() const { return gated ? kLanes : kPanel; }  // in the result
  int64_t aside_room() const { return kSetsAside ? SetAside::room(runs_) : 0; }

  // A row as `Product::pack` takes it, a lane for each weight. Returns its scale.
  template <class Stored>
  float read_weights(const Stored* from, int64_t count, float* to) const {
    using Read = std::conditional_t<kIsQuantised || sizeof(Stored) == 4, Stored, BFloat16>;  // which only shifts its bits
    const auto read = [=](int64_t k, Vec* v) {
      UNROLL for (int i = 0; i < kVecs; i++, k += kLanes) {
        v[i] = widen(reinterpret_cast<const Read*>(from) + k, count - k);
        if constexpr (kIsInt4) v[i] *= boosts_[k / kLanes];
      }
    };
    if constexpr (kIsQuantised)
      return quantise(depth_, to, read, [=](int64_t k, const BitVec* integers) { std::memcpy(to + k, integers, kRun * 4); }).scale;
    for (int64_t k = 0; k < depth_; k += kRun) read(k, reinterpret_cast<Vec*>(to + k));
    return 1;
  }

  // Several tiles each fetch a share of the next panel: otherwise memory would work only during the first.
  // A single tile is bound by memory, which an older Xeon reads a fifth faster in several streams, one for each group.
  Ahead ahead_of(const Run* panel, const void* following, int64_t tile, int64_t tiles, bool is_unpacked) const {
    constexpr int64_t kGroupBytes = sizeof(Run) / Product::kGroups;
    const char* const next = static_cast<const char*>(following);
    if (tiles == 1 && !is_unpacked) {
      if (kIsOlderXeon) return {next, kGroupBytes, runs_ * kGroupBytes, true};
      return {reinterpret_cast<const char*>(panel) + kPrefetchBytes, sizeof(Run), kGroupBytes};
    }
    const int64_t stride = ceil_div(sizeof(Run), tiles);
    return {next + runs_ * sizeof(Run) * tile / tiles, stride, ceil_div(stride, is_unpacked ? Int8Product::kGroups : Product::kGroups)};
  }

  Quantised pack_row(const float* x, Norm norm, Input* to, int tile_rows, float* floats) const {
    const float* const next = x + inputs;  // the row to fetch meanwhile
    if (norm.centres) subtract_mean(x, inputs, floats), x = floats;
    const float scale = norm.gain ? inverse_rms(x, inputs, norm.epsilon) : 1.f;
    const auto read_part = [=, boosts = boosts_.data()](int64_t k, Vec* v, int64_t room) __attribute__((always_inline)) {
      const auto part = [=](const float* from, int i) { return widen(from + k + i * kLanes, room - i * kLanes); };
      UNROLL for (int i = 0; i < kVecs; i++) v[i] = part(x, i), __builtin_prefetch(next + k + i * kLanes);
      if (norm.gain) UNROLL for (int i = 0; i < kVecs; i++) v[i] = v[i] * scale * part(norm.gain, i);
      if (norm.bias) UNROLL for (int i = 0; i < kVecs; i++) v[i] += part(norm.bias, i);
      if constexpr (kIsInt4) UNROLL for (int i = 0; i < kVecs; i++) v[i] /= boosts[k / kLanes + i];
    };
    const auto read = [=, size = inputs](int64_t k, Vec* v) __attribute__((always_inline)) {
      k + kRun <= size ? read_part(k, v, kRun) : read_part(k, v, size - k);  // the first has no edge to look for
    };
    if constexpr (kIsQuantised)
      return quantise(depth_, floats, read, [=](int64_t k, const BitVec* v) __attribute__((always_inline)) { Product::put(to + k * tile_rows, v); });
    else for (int64_t k = 0, depth = depth_; k < depth; k += kRun) {
      Vec v[kVecs];
      read(k, v);
      UNROLL for (int i = 0; i < kVecs; i++) store(to + k * tile_rows + i * kLanes, v[i]);
    }
    return {};
  }

  template <class By>
  ALWAYS_INLINE void multiply(const Tile& tile, const typename By::Run* weights, int64_t panel, Ahead ahead, const Into& into) const {
    const int64_t width = into.width(outputs);
    float* const y = into.y + tile.top * width + panel * panel_width();
    const auto fetch_results = [&](int first, int count) __attribute__((always_inline)) {
      for (int row = first; row < std::min(tile.rows, first + count); row++) {
        __builtin_prefetch(y + row * width, 1);
        if (!gated) __builtin_prefetch(y + row * width + kLanes, 1);
      }
    };
    Vec sums[kOnAmx ? 4 * kAmxRows : 2 * kRows];
    if constexpr (kOnAmx && !std::is_same_v<By, Int4Product>) {
      const int each = ceil_div(tile.rows, runs_);
      multiply_tile_on_amx<By>(tile.x, tile.rows, weights, runs_, ahead, sums, [&](int run) { fetch_results(run * each, each); });
    } else {
      fetch_results(0, tile.rows);
      if constexpr (kIsCoded) multiply_coded_tile(tile.x, tile.rows, weights, runs_, ahead, sums);
      else multiply_tile<By, kRows>(tile.x, tile.rows, weights, runs_, ahead, sums);
      if constexpr (kSetsAside)
        for (int row = 0; row < tile.rows; row++) SetAside::add(tile.aside + row * aside_room(), weights, sums + 2 * row);
    }
    finish(sums, tile, panel, y, into);
  }

  // The tiles from `first` up to `stop`, by this panel and the next. A last panel that has no next is paired with itself.
  template <class TileAt>
  void multiply_broadly(TileAt tile_at, int64_t first, int64_t stop, int64_t panel, const void* following, float* own, const Into& into) const {
    using UnpackedRun = typename Unpacked::Run;
    UnpackedRun* const unpacked = reinterpret_cast<UnpackedRun*>(own);
    BroadSums* const partial = reinterpret_cast<BroadSums*>(own + 2 * kSliceBytes / sizeof(float));
    const int64_t panels[2] = {panel, std::min(panel + 1, panels_ - 1)}, slices = ceil_div(runs_, kSliceBytes / sizeof(UnpackedRun));
    const int64_t width = into.width(outputs), each = panel_width(), share = ceil_div(sizeof(Run), stop - first);
    for (int64_t number = 0; number < slices; number++) {
      const int64_t begin = number * runs_ / slices, runs = (number + 1) * runs_ / slices - begin;
      const bool is_last = number + 1 == slices;
      Slice<UnpackedRun> slice{{unpacked, unpacked + runs}, runs, number == 0};
      for (int i = 0; i < 2; i++)
        if constexpr (std::is_same_v<Product, Unpacked>) slice.panels[i] = weights_ + panels[i] * runs_ + begin;
        else unpack<Product>(weights_ + panels[i] * runs_ + begin, runs, reinterpret_cast<BitVec*>(unpacked + i * runs));
      const char* next = static_cast<const char*>(is_last ? following : weights_ + panel * runs_ + begin + runs);
      for (int64_t at = first; at < stop; at++, next += runs * share) {
        const Tile tile = tile_at(at);
        float* const y = into.y + tile.top * width + panel * each;
        const BroadAhead ahead{next, int64_t(runs_ * sizeof(Run)), share, y, width, is_last ? tile.rows : 0, 2 * each};
        BroadSums& sums = partial[slices > 1 ? at - first : 0];
        multiply_broad_tile<Unpacked>(tile.x + begin * kRun * tile.rows, tile.rows, slice, ahead, sums);
        for (int i = 0; is_last && panel + i <= panels[1]; i++) finish(sums[i], tile, panel + i, y + i * each, into);
      }
    }
  }

  // Writes two vectors a row. Not inlined, so that every path rounds alike.
  __attribute__((noinline)) void finish(const Vec* sums, const Tile tile, int64_t panel, float* to, const Into& shared) const {
    const Into into = shared;  // or else each store would make the compiler read it again
    const int64_t width = into.width(outputs), second = gated ? outputs / 2 : kLanes;
    const int64_t room = (gated ? outputs / 2 : outputs) - panel * panel_width();
    // Copied as one struct, they would go in halves on AVX2, and their loads would stall.
    const Vec scale[2] = {affine_[panel].scale[0], affine_[panel].scale[1]}, bias[2] = {affine_[panel].bias[0], affine_[panel].bias[1]};
    const auto write = [&](Activation activation, int64_t room) __attribute__((always_inline)) {
      for (int row = 0; row < tile.rows; row++, to += width) {
        Vec v[2];
        UNROLL for (int half = 0; half < 2; half++) {
          if constexpr (kIsQuantised) {
            const IntVec integers = (IntVec)((BitVec)sums[2 * row + half] - Product::kOffset * uint32_t(tile.quantised[row].sum));
            v[half] = multiply_add(__builtin_convertvector(integers, Vec) * tile.quantised[row].scale, scale[half], bias[half]);
          } else {
            v[half] = sums[2 * row + half] + bias[half];
          }
        }
        if (__builtin_expect(tile.updates && tile.updates[row].adapter, 0))
          UNROLL for (int half = 0; half < 2; half++) v[half] += tile.updates[row].adapter->expand(2 * panel + half, tile.updates[row].low);
        Into{to, activation}.activate(v, 2);
        if (activation == Activation::silu_and_mul) into.put(to, silu(v[0]) * v[1], room);
        else into.put(to, v[0], room), into.put(to + second, v[1], gated ? room : room - kLanes);
      }
    };
    // With constants for the common cases, their loops have little to test.
    if (room >= kPanel && into.activation == Activation::none) write(Activation::none, kPanel);
    else if (room >= kLanes && into.activation == Activation::silu_and_mul) write(Activation::silu_and_mul, kLanes);
    else write(into.activation, room);
  }

  const int64_t runs_, depth_, panels_;  // inputs and outputs, rounded up to whole runs and panels
  const std::shared_ptr<char> memory_;
  Run* const weights_;
  std::vector<Affine> affine_;
  std::vector<Vec> boosts_;
};

}  // namespace INSTRUCTIONS
