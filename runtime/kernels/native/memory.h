// Where activations and packed weights live.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

#include "simd.h"

namespace INSTRUCTIONS {

// Aligned memory that only grows, so that a forward pass allocates nothing.
class Buffer {
 public:
  float* floats(int64_t count) {
    const size_t vectors = ceil_div(count, kLanes);
    if (vectors > data_.size()) data_.resize(vectors);
    return reinterpret_cast<float*>(data_.data());
  }

 private:
  std::vector<Vec> data_;
};

// Zeroed memory for weights, on huge pages where the system has them: a decoding step streams every weight
// once, and would miss the TLB on each small page. A mapping lives as long as any piece of it.
class Arena {
 public:
  std::shared_ptr<char> take(size_t bytes) {
    if (bytes > size_ - used_) {
      const size_t size = std::max(8 * bytes, kLeastMapping);  // what is never touched costs nothing
      void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
      madvise(start, size, MADV_HUGEPAGE);
#endif
      mapping_.reset(static_cast<char*>(start), [size](char* start) { munmap(start, size); });
      size_ = size, used_ = 0;
    }
    used_ += bytes;
    return {mapping_, mapping_.get() + used_ - bytes};
  }

 private:
  static constexpr size_t kLeastMapping = 64 << 20;
  std::shared_ptr<char> mapping_;
  size_t size_ = 0, used_ = 0;
};

}  // namespace INSTRUCTIONS
