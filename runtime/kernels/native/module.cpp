// The Python face of the kernels: checks shapes, lets go of the GIL, and runs an operation, or all layers at once.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "attention.h"
#include "linear.h"
#include "rotary.h"

namespace nb = nanobind;

namespace INSTRUCTIONS {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Input = Array<const float, 2>;
using Output = Array<float, 2>;
using Indices = Array<const int32_t, 1>;
using Vector = Array<const float, 1>;
using RmsNorm = std::optional<std::pair<Vector, float>>;  // gain and epsilon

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

// One layer's [keys or values][kv head][slot][head size].
using Pool = Array<float, 4>;

// Owns the memory of one engine. Not for two threads at once. Each call runs on as many threads as OpenMP gives
// its caller; `threads` only decides how sums are split, so that results do not change with the machine's load.
class Workspace {
 public:
  explicit Workspace(int threads) : threads_(threads) { require(threads > 0, "at least one thread is needed"); }

  // NumPy has no bfloat16, so the weight arrives as rows of bytes.
  Linear* pack(Array<const uint8_t, 2> weight, Format format, std::optional<Vector> bias, bool gated) {
    const int64_t rows = weight.shape(0), inputs = weight.shape(1) / element_bytes(format);
    require(weight.size() > 0 && weight.shape(1) % element_bytes(format) == 0 && !(gated && rows % 2),
            "the weight has the wrong shape");
    require(!bias || int64_t(bias->size()) == rows, "the bias has the wrong length");
    return new Linear(weight.data(), format, rows, inputs, bias ? bias->data() : nullptr, gated, arena_);
  }

  void linear(const Input& x, const Linear& layer, const Output& y) {
    const int64_t rows = x.shape(0);
    require(has_shape(x, rows, layer.inputs) && has_shape(y, rows, layer.outputs), "linear: shapes do not match");
    layer.apply(x.data(), rows, {}, y.data(), Into::replace, scratch_);
  }

  // Scales the queries of `qkv` in place.
  void attention(const Output& qkv, const Pool& pool, const Batch& batch, int window, const Output& y) {
    const Heads heads = heads_of(pool, batch, y.shape(1), qkv.shape(1), window);
    require(int64_t(qkv.shape(0)) == batch.plan.rows && y.shape(0) == qkv.shape(0), "attention: shapes do not match");
    rotate_and_store(qkv.data(), batch.plan.rows, heads, {}, {}, {}, batch.write_slots.data(), cache_of(pool));
    std::copy_n(attend(qkv.data(), heads, cache_of(pool), window, batch.plan, attended_, scratch_, threads_), y.size(), y.data());
  }

  // Adds every layer to `x`, and leaves the final states of the wanted rows in `y`. The last layer gives
  // the other rows only their keys and values.
  void layers(const Output& x, const std::vector<const Layer*>& layers, const std::vector<Pool>& pools, const Batch& batch,
              const Input& cos, const Input& sin, const Array<const int64_t, 1>& wanted, const Output& y) {
    const int64_t rows = batch.plan.rows, width = x.shape(1), count = wanted.size();
    require(has_shape(x, rows, width) && has_shape(y, count, width) && !pools.empty() && layers.size() == pools.size() &&
                has_shape(cos, rows, cos.shape(1)) && has_shape(sin, rows, cos.shape(1)),
            "layers: shapes do not match");
    std::vector<char> is_wanted(rows);
    for (int64_t i = 0; i < count; i++) {
      require(wanted(i) >= 0 && wanted(i) < rows, "a wanted row lies outside the batch");
      is_wanted[wanted(i)] = true;
    }

    // Up to the output projection, whose input it returns.
    const auto attention = [&](const Layer& layer, const Pool& pool, const AttentionPlan& plan) {
      const Heads heads = heads_of(pool, batch, layer.out.inputs, layer.qkv.outputs, layer.window);
      require(layer.qkv.inputs == width && layer.out.outputs == width && int(cos.shape(1)) * 2 == heads.size,
              "attention: shapes do not match");
      float* qkv = projected_.floats(rows * layer.qkv.outputs);
      layer.qkv.apply(x.data(), rows, norm_of(layer.attention_norm, width), qkv, Into::replace, scratch_);
      rotate_and_store(qkv, rows, heads, norm_of(layer.query_norm, heads.size), norm_of(layer.key_norm, heads.size),
                       {cos.data(), sin.data()}, batch.write_slots.data(), cache_of(pool));
      return attend(qkv, heads, cache_of(pool), layer.window, plan, attended_, scratch_, threads_);
    };
    for (size_t i = 0; i + 1 < layers.size(); i++) finish(*layers[i], attention(*layers[i], pools[i], batch.plan), x);

    AttentionPlan plan = batch.plan;
    plan.is_wanted = is_wanted.data();
    const float* attended = attention(*layers.back(), pools.back(), plan);
    const int64_t inputs = layers.back()->out.inputs;
    float* kept = projected_.floats(count * inputs);
    for (int64_t i = 0; i < count; i++) {
      std::copy_n(attended + wanted(i) * inputs, inputs, kept + i * inputs);
      std::copy_n(x.data() + wanted(i) * width, width, y.data() + i * width);
    }
    finish(*layers.back(), kept, y);
  }

 private:
  // Adds the output projection to `x`, and then the MLP.
  void finish(const Layer& layer, const float* attended, const Output& x) {
    const int64_t rows = x.shape(0), width = x.shape(1);
    require(layer.gate_up.gated && layer.gate_up.inputs == width && layer.gate_up.outputs == 2 * layer.down.inputs &&
                layer.down.outputs == width,
            "mlp: shapes do not match");
    layer.out.apply(attended, rows, {}, x.data(), Into::add, scratch_);
    float* inner = projected_.floats(rows * layer.down.inputs);
    layer.gate_up.apply(x.data(), rows, norm_of(layer.mlp_norm, width), inner, Into::silu_and_mul, scratch_);
    layer.down.apply(inner, rows, {}, x.data(), Into::add, scratch_);
  }

  static LayerCache cache_of(const Pool& pool) { return {pool.data(), pool.data() + pool.size() / 2, int64_t(pool.shape(2))}; }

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

// The builds that this CPU can run, fastest first.
nb::list runnable_builds() {
  nb::list builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C too
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl")) builds.append("avx512");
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
      .value("float32", Format::float32);
  nb::class_<Linear>(module, "Linear").def_ro("outputs", &Linear::outputs).def_ro("gated", &Linear::gated);
  using Matrix = const Linear&;
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<RmsNorm, Matrix, RmsNorm, RmsNorm, Matrix, RmsNorm, Matrix, Matrix, int>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 6>(), nb::keep_alive<1, 8>(), nb::keep_alive<1, 9>());
  nb::class_<Batch>(module, "Batch").def(nb::init<Indices, Indices, Indices, Array<const int32_t, 2>>());
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<int>())
      .def("pack", &Workspace::pack, nb::rv_policy::take_ownership)
      .def("linear", &Workspace::linear, unlocked)
      .def("attention", &Workspace::attention, unlocked)
      .def("layers", &Workspace::layers, unlocked);
  module.def("runnable_builds", runnable_builds);
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}

}  // namespace INSTRUCTIONS

// One more expansion, since NB_MODULE pastes its argument as it stands.
#define DEFINE_MODULE(name) NB_MODULE(name, module) { INSTRUCTIONS::define(module); }
DEFINE_MODULE(MODULE_NAME)
