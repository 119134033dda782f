// Calls a parser on one frame, as nvinfer does, and prints what it found.
// caller LIBRARY FUNCTION WIDTH HEIGHT CLASSES THRESHOLD [NAME TYPE COUNT FILE]...     CLASSES is 0 for a classifier.
#include <dlfcn.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <list>

#include "nvdsinfer_custom_impl.h"

int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_LAZY);
  void* function = library ? dlsym(library, words[2]) : nullptr;
  if (!function) return 2;
  const NvDsInferNetworkInfo input{unsigned(std::stoi(words[3])), unsigned(std::stoi(words[4])), 3};
  std::list<std::vector<char>> buffers;
  std::vector<NvDsInferLayerInfo> layers;
  for (int at = 7; at < count; at += 4) {
    std::ifstream file(words[at + 3], std::ios::binary);
    NvDsInferLayerInfo layer{};
    layer.layerName = words[at];
    layer.dataType = NvDsInferDataType(std::stoi(words[at + 1]));
    layer.inferDims.numElements = std::stoi(words[at + 2]);
    layer.buffer = buffers.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()).data();
    layers.push_back(layer);
  }
  if (const int classes = std::stoi(words[5])) {
    NvDsInferParseDetectionParams settings{};
    settings.perClassPreclusterThreshold.assign(classes, std::stof(words[6]));
    std::vector<NvDsInferObjectDetectionInfo> found;
    if (!NvDsInferParseCustomFunc(function)(layers, input, settings, found)) return 1;
    for (const auto& each : found)
      printf("%u\t%f\t%f\t%f\t%f\t%f\n", each.classId, each.detectionConfidence, each.left, each.top, each.width, each.height);
    return 0;
  }
  std::vector<NvDsInferAttribute> found;
  std::string description;
  if (!NvDsInferClassiferParseCustomFunc(function)(layers, input, std::stof(words[6]), found, description)) return 1;
  for (const auto& each : found) printf("%u\t%f\t%s\n", each.attributeValue, each.attributeConfidence, each.attributeLabel);
}
