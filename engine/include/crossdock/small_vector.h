#pragma once

// For the engine: a vector for lists that usually have one item.

#include <cstddef>
#include <utility>
#include <vector>

namespace crossdock {

/// A vector that holds one item without allocating. Most lists in a small transfer have one item, and allocating each
/// list would take most of the transfer's time. Moving the vector invalidates pointers to its items.
template <class T>
class SmallVector {
 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(T only) : only_(std::move(only)), size_(1) {}
  SmallVector(const SmallVector&) = default;
  SmallVector(SmallVector&& other) noexcept
      : only_(std::move(other.only_)), many_(std::move(other.many_)), size_(std::exchange(other.size_, 0)) {}
  SmallVector& operator=(const SmallVector&) = default;
  SmallVector& operator=(SmallVector&& other) noexcept {
    only_ = std::move(other.only_);
    many_ = std::exchange(other.many_, {});
    size_ = std::exchange(other.size_, 0);
    return *this;
  }
  ~SmallVector() = default;

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return size_ > 1 ? many_.data() : &only_; }
  const T* data() const { return size_ > 1 ? many_.data() : &only_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  const T& operator[](std::size_t index) const { return data()[index]; }
  const T& front() const { return *data(); }
  T& back() { return data()[size_ - 1]; }
  const T& back() const { return data()[size_ - 1]; }

  void push_back(T item) {
    if (size_ == 0) {
      only_ = std::move(item);
    } else {
      if (size_ == 1) {
        many_.reserve(4);
        many_.push_back(std::move(only_));
      }
      many_.push_back(std::move(item));
    }
    ++size_;
  }

  void clear() {
    if (size_ == 1) only_ = {};
    if (size_ > 1) many_ = std::vector<T>();
    size_ = 0;
  }

 private:
  T only_{};
  std::vector<T> many_;
  std::size_t size_ = 0;
};

}  // namespace crossdock
