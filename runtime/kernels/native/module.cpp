// The Python face of the kernels: checks shapes, lets go of the GIL, and runs half a layer a call.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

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

// Owns the scratch memory of one engine. Not for two threads at once.
class Workspace {
 public:
  explicit Workspace(int threads) : threads_(threads) { require(threads > 0, "at least one thread is needed"); }

  void linear(Input x, Gain gain, float epsilon, const Linear& layer, Output y) {
    const int64_t rows = x.shape(0);
    require(has_shape(x, rows, layer.inputs) && has_shape(y, rows, layer.outputs), "linear: shapes do not match");
    const Norm norm = norm_of(gain, layer.inputs, epsilon);
    nb::gil_scoped_release unlocked;
    layer.apply(x.data(), rows, norm, y.data(), scratch_, threads_);
  }

  void mlp(Input x, Gain gain, float epsilon, const Linear& gate_up, const Linear& down, Output y) {
    const int64_t rows = x.shape(0);
    require(has_shape(x, rows, gate_up.inputs) && gate_up.outputs == down.inputs && has_shape(y, rows, down.outputs),
            "mlp: shapes do not match");
    const Norm norm = norm_of(gain, gate_up.inputs, epsilon);
    nb::gil_scoped_release unlocked;
    float* inner = projected_.floats(rows * gate_up.outputs);
    gate_up.apply(x.data(), rows, norm, inner, scratch_, threads_);
    down.apply(inner, rows, {}, y.data(), scratch_, threads_);
  }

  // `pool` is one layer's [keys or values][kv head][slot][head size].
  void attention(Input x, Gain gain, Gain query_gain, Gain key_gain, float epsilon, const Linear& qkv, const Linear& out,
                 int window, Array<float, 4> pool, const Batch& batch, Output y) {
    const int64_t rows = batch.plan.rows;
    require(pool.shape(0) == 2 && pool.size() > 0 && window > 0, "attention: the pool or the window is empty");
    const Heads heads{int(out.inputs / pool.shape(3)), int(pool.shape(1)), int(pool.shape(3))};
    const LayerCache cache{pool.data(), pool.data() + pool.size() / 2, int64_t(pool.shape(2))};
    require(has_shape(x, rows, qkv.inputs) && has_shape(y, rows, out.outputs) && qkv.outputs == heads.row_width() &&
                out.inputs == heads.query * heads.size && heads.query % heads.kv == 0 &&
                int(batch.cos.shape(1)) * 2 == heads.size,
            "attention: shapes do not match");
    require(batch.highest_slot < cache.slots, "a slot lies outside the pool");
    const Norm norm = norm_of(gain, qkv.inputs, epsilon);
    const Norm query_norm = norm_of(query_gain, heads.size, epsilon), key_norm = norm_of(key_gain, heads.size, epsilon);

    nb::gil_scoped_release unlocked;
    float *projected = projected_.floats(rows * qkv.outputs), *attended = attended_.floats(rows * out.inputs);
    qkv.apply(x.data(), rows, norm, projected, scratch_, threads_);
    rotate_and_store(projected, rows, heads, query_norm, key_norm, {batch.cos.data(), batch.sin.data()},
                     batch.write_slots.data(), cache, threads_);
    attend(projected, heads, cache, window, batch.plan, attended, scratch_, threads_);
    out.apply(attended, rows, {}, y.data(), scratch_, threads_);
  }

 private:
  const int threads_;
  Buffer projected_, attended_, scratch_;
};

// NumPy has no bfloat16, so the weight arrives as rows of bytes.
void make_linear(Linear* self, Array<const uint8_t, 2> weight, Format format, Gain bias, bool gated) {
  const int64_t rows = weight.shape(0);
  require(weight.size() > 0 && weight.shape(1) % element_bytes(format) == 0 && !(gated && rows % 2),
          "the weight has the wrong shape");
  require(!bias || int64_t(bias->size()) == rows, "the bias has the wrong length");
  new (self) Linear(weight.data(), format, rows, weight.shape(1) / element_bytes(format), bias ? bias->data() : nullptr, gated);
}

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
  nb::class_<Linear>(module, "Linear").def("__init__", make_linear).def_ro("outputs", &Linear::outputs);
  nb::class_<Batch>(module, "Batch").def(nb::init<Indices, Indices, Indices, Array<const int32_t, 2>, Input, Input>());
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<int>())
      .def("linear", &Workspace::linear)
      .def("mlp", &Workspace::mlp)
      .def("attention", &Workspace::attention);
  module.def("runnable_builds", runnable_builds);
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}

}  // namespace INSTRUCTIONS

// One more expansion, since NB_MODULE pastes its argument as it stands.
#define DEFINE_MODULE(name) NB_MODULE(name, module) { INSTRUCTIONS::define(module); }
DEFINE_MODULE(MODULE_NAME)
