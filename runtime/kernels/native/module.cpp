// The Python face of the kernels: checks shapes, lets go of the GIL, and runs half a layer or all layers a call.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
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
using Gain = std::optional<Array<const float, 1>>;

void require(bool holds, const char* problem) {
  if (!holds) throw nb::value_error(problem);
}

template <class Matrix>
bool has_shape(const Matrix& matrix, int64_t rows, int64_t columns) {
  return int64_t(matrix.shape(0)) == rows && int64_t(matrix.shape(1)) == columns;
}

Norm norm_of(const Gain& gain, int64_t size, float epsilon) {
  require(!gain || int64_t(gain->size()) == size, "a norm's gain has the wrong length");
  return {gain ? gain->data() : nullptr, epsilon};
}

// A step's indices, checked once so that the layers can trust them.
struct Batch {
  Batch(Indices positions, Indices write_slots, Indices slots, Array<const int32_t, 2> segments, Input cos, Input sin)
      : positions(positions), write_slots(write_slots), slots(slots), segments(segments), cos(cos), sin(sin) {
    const int64_t rows = positions.size();
    require(int64_t(write_slots.size()) == rows && int64_t(cos.shape(0)) == rows && has_shape(sin, rows, cos.shape(1)),
            "the batch's arrays differ in length");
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
  Input cos, sin;
  AttentionPlan plan;
  int32_t highest_slot = -1;
};

// The two halves of a layer. Python keeps what they point to alive.
struct Attention {
  Attention(Gain gain, Gain query_gain, Gain key_gain, float epsilon, const Linear& qkv, const Linear& out, int window)
      : gain(gain), query_gain(query_gain), key_gain(key_gain), epsilon(epsilon), qkv(qkv), out(out), window(window) {}
  Gain gain, query_gain, key_gain;
  float epsilon;
  const Linear &qkv, &out;
  int window;
};

struct Mlp {
  Mlp(Gain gain, float epsilon, const Linear& gate_up, const Linear& down)
      : gain(gain), epsilon(epsilon), gate_up(gate_up), down(down) {}
  Gain gain;
  float epsilon;
  const Linear &gate_up, &down;
};

// One layer's [keys or values][kv head][slot][head size].
using Pool = Array<float, 4>;

// Owns the memory of one engine. Not for two threads at once.
class Workspace {
 public:
  explicit Workspace(int threads) : threads_(threads) { require(threads > 0, "at least one thread is needed"); }

  // NumPy has no bfloat16, so the weight arrives as rows of bytes.
  Linear* pack(Array<const uint8_t, 2> weight, Format format, Gain bias, bool gated) {
    const int64_t rows = weight.shape(0), inputs = weight.shape(1) / element_bytes(format);
    require(weight.size() > 0 && weight.shape(1) % element_bytes(format) == 0 && !(gated && rows % 2),
            "the weight has the wrong shape");
    require(!bias || int64_t(bias->size()) == rows, "the bias has the wrong length");
    return new Linear(weight.data(), format, rows, inputs, bias ? bias->data() : nullptr, gated, arena_);
  }

  void linear(const Input& x, const Gain& gain, float epsilon, const Linear& layer, const Output& y) {
    const int64_t rows = x.shape(0);
    require(has_shape(x, rows, layer.inputs) && has_shape(y, rows, layer.outputs), "linear: shapes do not match");
    layer.apply(x.data(), rows, norm_of(gain, layer.inputs, epsilon), y.data(), Into::replace, scratch_, threads_);
  }

  void mlp(const Input& x, const Mlp& mlp, const Output& y) {
    require(has_shape(y, x.shape(0), x.shape(1)), "mlp: shapes do not match");
    run_mlp(x.data(), x.shape(0), x.shape(1), mlp, y.data(), Into::replace);
  }

  void attention(const Input& x, const Attention& layer, const Pool& pool, const Batch& batch, const Output& y) {
    const int64_t rows = batch.plan.rows, width = layer.qkv.inputs;
    require(has_shape(x, rows, width) && has_shape(y, rows, width), "attention: shapes do not match");
    const float* attended = run_attention(x.data(), width, layer, pool, batch, batch.plan);
    layer.out.apply(attended, rows, {}, y.data(), Into::replace, scratch_, threads_);
  }

  // Adds every layer to `x`, and leaves the final states of the wanted rows in `y`. The last layer gives
  // the other rows only their keys and values.
  void layers(const Output& x, const std::vector<const Attention*>& attentions, const std::vector<const Mlp*>& mlps,
              const std::vector<Pool>& pools, const Batch& batch, const Array<const int64_t, 1>& wanted, const Output& y) {
    const int64_t rows = batch.plan.rows, width = x.shape(1), count = wanted.size();
    require(has_shape(x, rows, width) && has_shape(y, count, width) && !pools.empty() &&
                attentions.size() == pools.size() && mlps.size() == pools.size(),
            "layers: shapes do not match");
    std::vector<char> is_wanted(rows);
    for (int64_t i = 0; i < count; i++) {
      require(wanted(i) >= 0 && wanted(i) < rows, "a wanted row lies outside the batch");
      is_wanted[wanted(i)] = true;
    }

    for (size_t layer = 0; layer + 1 < pools.size(); layer++) {
      const float* attended = run_attention(x.data(), width, *attentions[layer], pools[layer], batch, batch.plan);
      attentions[layer]->out.apply(attended, rows, {}, x.data(), Into::add, scratch_, threads_);
      run_mlp(x.data(), rows, width, *mlps[layer], x.data(), Into::add);
    }

    AttentionPlan plan = batch.plan;
    plan.is_wanted = is_wanted.data();
    const Linear& out = attentions.back()->out;
    const float* attended = run_attention(x.data(), width, *attentions.back(), pools.back(), batch, plan);
    float* kept = projected_.floats(count * out.inputs);
    for (int64_t i = 0; i < count; i++) {
      std::copy_n(attended + wanted(i) * out.inputs, out.inputs, kept + i * out.inputs);
      std::copy_n(x.data() + wanted(i) * width, width, y.data() + i * width);
    }
    out.apply(kept, count, {}, y.data(), Into::add, scratch_, threads_);
    run_mlp(y.data(), count, width, *mlps.back(), y.data(), Into::add);
  }

 private:
  void run_mlp(const float* x, int64_t rows, int64_t width, const Mlp& mlp, float* y, Into into) {
    require(mlp.gate_up.inputs == width && mlp.gate_up.outputs == mlp.down.inputs && mlp.down.outputs == width,
            "mlp: shapes do not match");
    float* inner = projected_.floats(rows * mlp.gate_up.outputs);
    mlp.gate_up.apply(x, rows, norm_of(mlp.gain, width, mlp.epsilon), inner, Into::replace, scratch_, threads_);
    mlp.down.apply(inner, rows, {}, y, into, scratch_, threads_);
  }

  // Up to the output projection, whose input it returns.
  const float* run_attention(const float* x, int64_t width, const Attention& layer, const Pool& pool, const Batch& batch,
                             const AttentionPlan& plan) {
    require(pool.shape(0) == 2 && pool.size() > 0 && layer.window > 0, "attention: the pool or the window is empty");
    const Heads heads{int(layer.out.inputs / pool.shape(3)), int(pool.shape(1)), int(pool.shape(3))};
    const LayerCache cache{pool.data(), pool.data() + pool.size() / 2, int64_t(pool.shape(2))};
    require(layer.qkv.inputs == width && layer.out.outputs == width && layer.qkv.outputs == heads.row_width() &&
                layer.out.inputs == heads.query * heads.size && heads.query % heads.kv == 0 &&
                int(batch.cos.shape(1)) * 2 == heads.size,
            "attention: shapes do not match");
    require(batch.highest_slot < cache.slots, "a slot lies outside the pool");
    const auto norm = [&](const Gain& gain, int64_t size) { return norm_of(gain, size, layer.epsilon); };

    float* projected = projected_.floats(plan.rows * layer.qkv.outputs);
    layer.qkv.apply(x, plan.rows, norm(layer.gain, width), projected, Into::replace, scratch_, threads_);
    rotate_and_store(projected, plan.rows, heads, norm(layer.query_gain, heads.size), norm(layer.key_gain, heads.size),
                     {batch.cos.data(), batch.sin.data()}, batch.write_slots.data(), cache, threads_);
    return attend(projected, heads, cache, layer.window, plan, attended_, scratch_, threads_);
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
  nb::class_<Linear>(module, "Linear").def_ro("outputs", &Linear::outputs);
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<Gain, Gain, Gain, float, const Linear&, const Linear&, int>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>());
  nb::class_<Mlp>(module, "Mlp")
      .def(nb::init<Gain, float, const Linear&, const Linear&>(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>());
  nb::class_<Batch>(module, "Batch").def(nb::init<Indices, Indices, Indices, Array<const int32_t, 2>, Input, Input>());
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<int>())
      .def("pack", &Workspace::pack, nb::rv_policy::take_ownership)
      .def("linear", &Workspace::linear, unlocked)
      .def("mlp", &Workspace::mlp, unlocked)
      .def("attention", &Workspace::attention, unlocked)
      .def("layers", &Workspace::layers, unlocked);
  module.def("runnable_builds", runnable_builds);
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}

}  // namespace INSTRUCTIONS

// One more expansion, since NB_MODULE pastes its argument as it stands.
#define DEFINE_MODULE(name) NB_MODULE(name, module) { INSTRUCTIONS::define(module); }
DEFINE_MODULE(MODULE_NAME)
