/// Seeded inputs for the tests of kernels.
#pragma once

#include <array>
#include <random>
#include <string>
#include <vector>

#include "lib/numeric/dtype.hpp"

namespace shardkit::testing {

constexpr std::array kCastableTypes = {DType::float64, DType::float32, DType::float16,
                                       DType::bfloat16};

inline std::string random_bytes(std::mt19937& random, size_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

template <class Number>
std::string_view bytes_of_numbers(const std::vector<Number>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)};
}

}  // namespace shardkit::testing
