// The Python face of the kernels: checks shapes, lets go of the GIL, and runs an operation, or all layers at once.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "attention.h"
#include "linear.h"
#include "rotary.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace INSTRUCTIONS {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Input = Array<const float, 2>;
using Output = Array<float, 2>;
using Indices = Array<const int32_t, 1>;
using Vector = Array<const float, 1>;
using RmsNorm = std::optional<std::pair<Vector, float>>;  // gain and epsilon
using LayerNorm = std::tuple<Vector, float, Vector>;      // and bias

void require(bool holds, const char* problem) {
  if (!holds) throw nb::value_error(problem);
}

template <class Matrix>
bool has_shape(const Matrix& matrix, int64_t rows, int64_t columns) {
  return int64_t(matrix.shape(0)) == rows && int64_t(matrix.shape(1)) == columns;
}

Norm norm_of(const RmsNorm& norm, int64_t size) {
  require(!norm || int64_t(norm->first.size()) == size, "a norm's gain has the wrong length");
  return norm ? Norm{norm->first.data(), norm->second} : Norm{};
}

Norm norm_of(const LayerNorm& norm, int64_t size) {
  const auto& [gain, epsilon, bias] = norm;
  require(int64_t(gain.size()) == size && bias.size() == gain.size(), "a norm's gain or bias has the wrong length");
  return {gain.data(), epsilon, bias.data()};
}

// A step's indices, checked once so that the layers can trust them.
struct Batch {
  Batch(Indices positions, Indices write_slots, Indices slots, Array<const int32_t, 2> segments)
      : positions(positions), write_slots(write_slots), slots(slots), segments(segments) {
    const int64_t rows = positions.size();
    require(int64_t(write_slots.size()) == rows, "the batch's arrays differ in length");
    require(rows > 0, "the batch is empty");
    require(segments.shape(1) * sizeof(int32_t) == sizeof(Segment), "a segment has five fields");
    plan = {rows, int64_t(segments.shape(0)), positions.data(), slots.data(), reinterpret_cast<const Segment*>(segments.data())};
    for (const Segment* s = plan.segments; s < plan.segments + plan.segment_count; s++)
      require(s->row_begin >= 0 && s->row_end <= rows && s->slots_at >= 0 && s->key_begin >= 0 &&
                  int64_t(s->slots_at) + s->key_end <= int64_t(slots.size()),
              "a segment reaches outside the batch");
    for (size_t i = 0; i < slots.size(); i++) {
      require(slots(i) >= 0, "a slot is negative");
      highest_slot = std::max(highest_slot, slots(i));
    }
    for (int64_t row = 0; row < rows; row++) highest_slot = std::max(highest_slot, write_slots(row));
  }

  Indices positions, write_slots, slots;
  Array<const int32_t, 2> segments;
  AttentionPlan plan;
  int32_t highest_slot = -1;
};

// `FusedLayer` in cpu.py. Python keeps what it points to alive.
struct Layer {
  RmsNorm attention_norm;
  const Linear& qkv;
  RmsNorm query_norm, key_norm;
  const Linear& out;
  RmsNorm mlp_norm;
  const Linear &gate_up, &down;
  int window;
};

// One layer's [keys or values][kv head][slot][head size]: float32, or bfloat16 as int16, since NumPy has none.
using Pool = nb::ndarray<nb::ndim<4>, nb::c_contig, nb::device::cpu>;

// Of a checkpoint's weights, and of the products that they are packed for.
enum class Format { bfloat16, float16, float32, int8 };

// Owns the memory of one engine. Not for two threads at once. Each call runs on as many threads as OpenMP gives
// its caller; `threads` only decides how sums are split, so that results do not change with the machine's load.
class Workspace {
 public:
  explicit Workspace(int threads) : threads_(threads) { require(threads > 0, "at least one thread is needed"); }

  // The weight arrives as rows of bytes. Without instructions for them, products in bfloat16 are done in float32.
  Linear* pack(Array<const uint8_t, 2> weight, Format stored, Format products, std::optional<Vector> bias, bool gated) {
    const int64_t each = stored == Format::float32 ? 4 : 2, rows = weight.shape(0), inputs = weight.shape(1) / each;
    require(weight.size() > 0 && weight.shape(1) % each == 0 && !(gated && rows % 2), "the weight has the wrong shape");
    require(!bias || int64_t(bias->size()) == rows, "the bias has the wrong length");
    require(stored != Format::int8 && products != Format::float16 && (products != Format::bfloat16 || stored == products),
            "these weights cannot be packed for these products");
    const auto packed = [&](auto number) -> Linear* {
      using Stored = decltype(number);
      const Stored* const from = reinterpret_cast<const Stored*>(weight.data());
      const float* const own_bias = bias ? bias->data() : nullptr;
      if (products == Format::int8) return new PackedLinear<Int8Product>(from, rows, inputs, own_bias, gated, arena_);
      if constexpr (kHasBFloat16 && std::is_same_v<Stored, BFloat16>)
        if (products == Format::bfloat16) return new PackedLinear<BFloat16Product>(from, rows, inputs, own_bias, gated, arena_);
      return new PackedLinear<FloatProduct<Stored>>(from, rows, inputs, own_bias, gated, arena_);
    };
    return stored == Format::bfloat16 ? packed(BFloat16{}) : stored == Format::float16 ? packed(Float16{}) : packed(float{});
  }

  void attach(Linear& layer, size_t adapter, const Input& down, const Input& up) {
    const int64_t rank = down.shape(0);
    require(rank > 0 && has_shape(down, rank, layer.inputs) && has_shape(up, layer.outputs, rank), "attach: shapes do not match");
    layer.attach(adapter, down.data(), up.data(), rank, arena_);
  }

  void dequantise(const Linear& layer, const Array<const int64_t, 1>& rows, const Output& y) {
    const auto* table = dynamic_cast<const PackedLinear<Int8Product>*>(&layer);
    require(table && has_shape(y, rows.size(), layer.inputs), "dequantise: the layer is not int8, or shapes do not match");
    for (size_t i = 0; i < rows.size(); i++) {
      require(rows(i) >= 0 && rows(i) < layer.outputs, "a row lies outside the table");
      table->dequantise(rows(i), y.data() + i * layer.inputs, scratch_);
    }
  }

  void linear(const Input& x, const Linear& layer, const Output& y) {
    const int64_t rows = x.shape(0);
    require(has_shape(x, rows, layer.inputs) && has_shape(y, rows, layer.outputs), "linear: shapes do not match");
    layer.apply(x.data(), rows, {}, y.data(), Into::replace, scratch_);
  }

  void rms_norm(const Input& x, const RmsNorm& given, const Output& y) {
    const int64_t rows = x.shape(0), size = x.shape(1);
    require(given && has_shape(y, rows, size), "rms_norm: shapes do not match");
    const Norm norm = norm_of(given, size);
    for (int64_t at = 0; at < rows * size; at += size) {
      const float scale = inverse_rms(x.data() + at, size, norm.epsilon);
      for (int64_t k = 0; k < size; k++) y.data()[at + k] = x.data()[at + k] * scale * norm.gain[k];
    }
  }

  // Scales the queries of `qkv` in place.
  void attention(const Output& qkv, const Pool& pool, const Batch& batch, int window, const Output& y) {
    const Heads heads = heads_of(pool, batch, y.shape(1), qkv.shape(1), window);
    require(int64_t(qkv.shape(0)) == batch.plan.rows && y.shape(0) == qkv.shape(0), "attention: shapes do not match");
    std::copy_n(store_and_attend(qkv.data(), heads, {}, {}, {}, pool, window, batch, batch.plan), y.size(), y.data());
  }

  // Adds every layer to `x`, and leaves the final states of the wanted rows in `y`. The last layer gives
  // the other rows only their keys and values. `adapters` has each row's, if any row has one.
  void layers(const Output& x, const std::vector<const Layer*>& layers, const std::vector<Pool>& pools, const Batch& batch,
              const Input& cos, const Input& sin, const Array<const int64_t, 1>& wanted, const Output& y,
              const std::optional<Indices>& adapters) {
    const int64_t rows = batch.plan.rows, width = x.shape(1), count = wanted.size();
    require(has_shape(x, rows, width) && has_shape(y, count, width) && !pools.empty() && layers.size() == pools.size() &&
                has_shape(cos, rows, cos.shape(1)) && has_shape(sin, rows, cos.shape(1)),
            "layers: shapes do not match");
    std::vector<char> is_wanted(rows);
    for (int64_t i = 0; i < count; i++) {
      require(wanted(i) >= 0 && wanted(i) < rows, "a wanted row lies outside the batch");
      is_wanted[wanted(i)] = true;
    }
    std::optional<AdaptedRows> of_all, of_wanted;
    if (adapters) {
      require(int64_t(adapters->size()) == rows, "layers: each row needs an adapter's number");
      std::vector<int32_t> kept(count);
      for (int64_t i = 0; i < count; i++) kept[i] = (*adapters)(wanted(i));
      of_all.emplace(std::vector<int32_t>(adapters->data(), adapters->data() + rows)), of_wanted.emplace(kept);
    }
    AdaptedRows* const adapted = adapters ? &*of_all : nullptr;

    // Up to the output projection, whose input it returns.
    const auto attention = [&](const Layer& layer, const Pool& pool, const AttentionPlan& plan) {
      const Heads heads = heads_of(pool, batch, layer.out.inputs, layer.qkv.outputs, layer.window);
      require(layer.qkv.inputs == width && layer.out.outputs == width && int(cos.shape(1)) * 2 == heads.size,
              "attention: shapes do not match");
      float* qkv = projected_.floats(rows * layer.qkv.outputs);
      layer.qkv.apply(x.data(), rows, norm_of(layer.attention_norm, width), qkv, Into::replace, scratch_, adapted);
      return store_and_attend(qkv, heads, norm_of(layer.query_norm, heads.size), norm_of(layer.key_norm, heads.size),
                              {cos.data(), sin.data()}, pool, layer.window, batch, plan);
    };
    for (size_t i = 0; i + 1 < layers.size(); i++) finish(*layers[i], attention(*layers[i], pools[i], batch.plan), x, adapted);

    AttentionPlan plan = batch.plan;
    plan.is_wanted = is_wanted.data();
    const float* attended = attention(*layers.back(), pools.back(), plan);
    const int64_t inputs = layers.back()->out.inputs;
    float* kept = projected_.floats(count * inputs);
    for (int64_t i = 0; i < count; i++) {
      std::copy_n(attended + wanted(i) * inputs, inputs, kept + i * inputs);
      std::copy_n(x.data() + wanted(i) * width, width, y.data() + i * width);
    }
    finish(*layers.back(), kept, y, adapters ? &*of_wanted : nullptr);
  }

  // Adds a layer of a vision encoder to `x`. The arguments after `batch` are `EncoderLayer` in cpu.py.
  void encoder_layer(const Output& x, const Pool& pool, const Batch& batch, const LayerNorm& attention_norm, const Linear& qkv,
                     const Linear& out, const LayerNorm& mlp_norm, const Linear& up, const Linear& down, bool is_quick) {
    const int64_t rows = batch.plan.rows, width = qkv.inputs;
    require(has_shape(x, rows, width) && out.outputs == width && up.inputs == width && up.outputs == down.inputs &&
                down.outputs == width,
            "encoder_layer: shapes do not match");
    const Heads heads = heads_of(pool, batch, out.inputs, qkv.outputs, rows);
    float* const inner = projected_.floats(rows * std::max(qkv.outputs, up.outputs));
    qkv.apply(x.data(), rows, norm_of(attention_norm, width), inner, Into::replace, scratch_);
    out.apply(store_and_attend(inner, heads, {}, {}, {}, pool, rows, batch, batch.plan), rows, {}, x.data(), Into::add, scratch_);
    up.apply(x.data(), rows, norm_of(mlp_norm, width), inner, is_quick ? Into::quick_gelu : Into::gelu, scratch_);
    down.apply(inner, rows, {}, x.data(), Into::add, scratch_);
  }

 private:
  // Adds the output projection to `x`, and then the MLP.
  void finish(const Layer& layer, const float* attended, const Output& x, AdaptedRows* adapted) {
    const int64_t rows = x.shape(0), width = x.shape(1);
    require(layer.gate_up.gated && layer.gate_up.inputs == width && layer.gate_up.outputs == 2 * layer.down.inputs &&
                layer.down.outputs == width,
            "mlp: shapes do not match");
    layer.out.apply(attended, rows, {}, x.data(), Into::add, scratch_, adapted);
    float* inner = projected_.floats(rows * layer.down.inputs);
    layer.gate_up.apply(x.data(), rows, norm_of(layer.mlp_norm, width), inner, Into::silu_and_mul, scratch_, adapted);
    layer.down.apply(inner, rows, {}, x.data(), Into::add, scratch_, adapted);
  }

  const float* store_and_attend(float* qkv, Heads heads, Norm query_norm, Norm key_norm, Rotation rotation, const Pool& pool,
                                int window, const Batch& batch, const AttentionPlan& plan) {
    const auto on = [&](auto* keys) {
      const LayerCache<std::remove_pointer_t<decltype(keys)>> cache{keys, keys + pool.size() / 2, int64_t(pool.shape(2))};
      rotate_and_store(qkv, plan.rows, heads, query_norm, key_norm, rotation, batch.write_slots.data(), cache);
      return attend(qkv, heads, cache, window, plan, attended_, scratch_, threads_);
    };
    if (pool.dtype() == nb::dtype<float>()) return on(static_cast<float*>(pool.data()));
    require(pool.dtype() == nb::dtype<int16_t>(), "the pool is neither float32 nor bfloat16");
    return on(static_cast<BFloat16*>(pool.data()));
  }

  static Heads heads_of(const Pool& pool, const Batch& batch, int64_t query_width, int64_t qkv_width, int window) {
    require(pool.shape(0) == 2 && pool.size() > 0 && window > 0, "attention: the pool or the window is empty");
    const Heads heads{int(query_width / pool.shape(3)), int(pool.shape(1)), int(pool.shape(3))};
    require(qkv_width == heads.row_width() && query_width == heads.query * heads.size && heads.query > 0 &&
                heads.query % heads.kv == 0,
            "attention: shapes do not match");
    require(batch.highest_slot < int64_t(pool.shape(2)), "a slot lies outside the pool");
    return heads;
  }

  const int threads_;
  Arena arena_;
  Buffer projected_, attended_, scratch_;
};

// Linux lends AMX's registers only to a process that asks for them.
bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// The builds that this CPU can run, fastest first.
nb::list runnable_builds() {
  nb::list builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C too
    unsigned features = 0, amx_features = 0, more_features = 0, unused;  // older compilers know no names for these bits
    __get_cpuid_count(7, 0, &unused, &unused, &features, &amx_features);
    __get_cpuid_count(7, 1, &more_features, &unused, &unused, &unused);
    const bool wide_vnni = features >> 11 & 1, narrow_vnni = more_features >> 4 & 1, bfloat16 = more_features >> 5 & 1;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      const bool amx = (amx_features >> 22 & 1) && (amx_features >> 25 & 1);  // for bfloat16, and for int8
      if (wide_vnni && bfloat16 && amx && may_use_amx()) builds.append("amx");
      if (wide_vnni && bfloat16) builds.append("avx512_bf16");
      if (wide_vnni) builds.append("avx512_vnni");
      builds.append("avx512");
    }
    if (narrow_vnni) builds.append("avx2_vnni");
    builds.append("avx2");
  }
#endif
  builds.append("portable");
  return builds;
}

void define(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("float32", Format::float32)
      .value("int8", Format::int8);
  nb::class_<Linear>(module, "Linear")
      .def_ro("inputs", &Linear::inputs)
      .def_ro("outputs", &Linear::outputs)
      .def_ro("gated", &Linear::gated);
  using Matrix = const Linear&;
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<RmsNorm, Matrix, RmsNorm, RmsNorm, Matrix, RmsNorm, Matrix, Matrix, int>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 6>(), nb::keep_alive<1, 8>(), nb::keep_alive<1, 9>());
  nb::class_<Batch>(module, "Batch").def(nb::init<Indices, Indices, Indices, Array<const int32_t, 2>>());
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<int>())
      .def("pack", &Workspace::pack, nb::rv_policy::take_ownership)
      .def("attach", &Workspace::attach)
      .def("dequantise", &Workspace::dequantise, unlocked)
      .def("rms_norm", &Workspace::rms_norm)
      .def("linear", &Workspace::linear, unlocked)
      .def("attention", &Workspace::attention, unlocked)
      .def("encoder_layer", &Workspace::encoder_layer, unlocked)
      .def("layers", &Workspace::layers, unlocked, "x"_a, "layers"_a, "pools"_a, "batch"_a, "cos"_a, "sin"_a, "wanted"_a, "y"_a,
           "adapters"_a = nb::none());
  module.def("runnable_builds", runnable_builds);
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}

}  // namespace INSTRUCTIONS

// One more expansion, since NB_MODULE pastes its argument as it stands.
#define DEFINE_MODULE(name) NB_MODULE(name, module) { INSTRUCTIONS::define(module); }
DEFINE_MODULE(MODULE_NAME)
