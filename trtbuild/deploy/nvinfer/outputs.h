// What both of trtbuild's nvinfer parsers need: an output's values, and the files beside the library.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "nvdsinfer_custom_impl.h"

namespace {

std::string besideLibrary(const std::string& name) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&besideLibrary), &info);
  const std::string library = info.dli_fname ? info.dli_fname : "";
  return library.substr(0, library.rfind('/') + 1) + name;
}

using Names = std::vector<const char*>;

// Opens TensorRT plugin libraries when this one is loaded.
struct Plugins {
  explicit Plugins(const Names& names) {
    for (const char* name : names)
      if (!dlopen(besideLibrary(name).c_str(), RTLD_LAZY | RTLD_GLOBAL)) std::cerr << dlerror() << "\n";
  }
};

float fromHalf(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = std::ldexp(float(exponent ? fraction + 1024 : fraction), std::max(exponent, 1) - 25);
  const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

// One frame's part of an output, which must hold at least `needed` values.
class Output {
 public:
  Output() = default;

  Output(const std::vector<NvDsInferLayerInfo>& layers, const std::string& name, size_t needed) {
    const auto layer = std::find_if(layers.begin(), layers.end(), [&](auto& each) { return name == each.layerName; });
    if (layer == layers.end() || !layer->buffer || layer->inferDims.numElements < needed)
      throw std::runtime_error("The output " + name + " is missing or too small: the engine is not this export's.");
    type_ = layer->dataType;
    values_ = layer->buffer;
    if (type_ != FLOAT && type_ != HALF && type_ != INT32 && type_ != kInt64)
      throw std::runtime_error("The output " + name + " has a type that this parser cannot read.");
  }

  float operator[](size_t index) const {
    if (type_ == FLOAT) return static_cast<const float*>(values_)[index];
    if (type_ == HALF) return fromHalf(static_cast<const uint16_t*>(values_)[index]);
    if (type_ == INT32) return static_cast<const int32_t*>(values_)[index];
    return static_cast<const int64_t*>(values_)[index];
  }

 private:
  static constexpr int kInt64 = 4;  // Older releases have no name for it.
  int type_ = FLOAT;
  const void* values_ = nullptr;
};

// The softmax of `count` logits, at the one whose value is `own`.
template <typename Logits>
float softmaxAt(float own, size_t count, Logits logit) {
  float sum = 0;
  for (size_t index = 0; index < count; ++index) sum += std::exp(logit(index) - own);
  return 1 / sum;
}

// nvinfer expects false, not an exception.
template <typename Work>
bool reported(Work work) {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return false;
  }
}

}  // namespace
