// Working memory that is allocated once.
#pragma once

#include <memory>
#include <new>

namespace finback {

// Aligned to a cache line and left uninitialised, so that what is never used is never resident.
template <class T>
class Scratch {
 public:
  explicit Scratch(size_t count = 0)
      : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}

  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace finback
